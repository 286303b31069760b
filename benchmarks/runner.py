"""One run of one contestant, under torchrun."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.contestants import Contestant
from benchmarks.workloads import Row


@dataclass(frozen=True)
class Run:
    tokens: list[int]
    seconds: list[float]
    """Both are for each step after the warm-up."""
    peak_mib: float
    losses: list[float]

    @property
    def tokens_per_second(self) -> float:
        return sum(self.tokens) / sum(self.seconds)

    @property
    def stalled(self) -> bool:
        """torch.compile may recompile for a new shape after the warm-up, which would understate a peer."""
        rates = [tokens / seconds for tokens, seconds in zip(self.tokens, self.seconds, strict=True)]
        return min(rates) < max(rates) / 3


def run_once(contestant: Contestant, model: str, steps: list[list[Row]], warm_up: int) -> Run:
    metrics = metrics_of(contestant, model, steps)
    tokens, seconds, losses = ([step[key] for step in metrics] for key in ("tokens", "seconds", "loss"))
    if tokens != (held := [sum(len(row["input_ids"]) for row in step) for step in steps]):
        raise SystemExit(f"{contestant.name} counts {tokens} tokens a step, but the rows hold {held}")
    return Run(tokens[warm_up:], seconds[warm_up:], metrics[-1]["peak_memory"] / 2**20, losses)


def metrics_of(contestant: Contestant, model: str, steps: list[list[Row]]) -> list[dict[str, Any]]:
    """Train, and return the lines of metrics.jsonl."""
    with tempfile.TemporaryDirectory(prefix="plait-race-") as folder:
        rows, output, log = Path(folder, "rows.jsonl"), Path(folder, "output"), Path(folder, "log")
        rows.write_text("".join(json.dumps(row.get("record", row)) + "\n" for step in steps for row in step))
        torchrun = [contestant.python, "-m", "torch.distributed.run", "--standalone"]
        command = [*torchrun, f"--nproc-per-node={contestant.ranks}"]
        command += contestant.arguments(model, rows, output, len(steps[0]))
        environment = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"}
        environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(contestant.threads))
        environment["CUDA_VISIBLE_DEVICES"] = ""
        # Each instruction set gets its own kernels. Compiled peers have crashed on a cache that runs with AVX2 filled.
        kernels = f"plait-race-kernels-{os.getuid()}-{environment.get('ATEN_CPU_CAPABILITY', 'best')}"
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(Path(tempfile.gettempdir(), kernels))
        if contestant.allocator is not None:
            environment["GLIBC_TUNABLES"] = contestant.allocator
        with log.open("w") as file:
            process = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
        try:
            while process.poll() is None and len(_lines(output)) < len(steps):
                time.sleep(0.2)
        finally:
            _end(process)  # a last save isn't measured, and its writes would slow the next contestant down
        if len(lines := _lines(output)) < len(steps):
            raise SystemExit(f"{log.read_text()}\n{contestant.name} failed")
    return [json.loads(line) for line in lines]


def _lines(output: Path) -> list[str]:
    """The whole ones."""
    metrics = output / "metrics.jsonl"
    return metrics.read_text().split("\n")[:-1] if metrics.exists() else []


def _end(process: subprocess.Popen[bytes]) -> None:
    """torchrun gives each rank a session of its own, so there is no one group to signal."""
    family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    for member in (process, *family):
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    psutil.wait_procs(family, timeout=1)

"""The seconds until the first step begins and ends, for `plait train` and for a plain Trainer script, with warm caches.

It also times `--help` and two typing mistakes. Both trainers run on the CPU in fp32, on the same short rows.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice, product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from huggingface_hub import hf_hub_download

import plait

DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, BATCH_SIZE, LORA_RANK = 64, 2, 8
PLAIT = [sys.executable, "-m", "plait"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


class Case(NamedTuple):
    model: str
    is_folder: bool
    ranks: int
    lora_rank: int

    @property
    def name(self) -> str:
        """The folder is the hub cache's, which the first start by name has filled."""
        return str(Path(hf_hub_download(self.model, "config.json")).parent) if self.is_folder else self.model

    def __str__(self) -> str:
        source, weights = "folder" if self.is_folder else "hub name", "LoRA" if self.lora_rank else "all weights"
        return f"{self.model.partition('/')[2]} | {source} | {self.ranks} | {weights}"


ALL_CASES = [Case(*each) for each in product((DISTILGPT2, SMOLLM2), (False, True), (1, 2), (0, LORA_RANK))]
CASES = [
    Case(DISTILGPT2, True, 1, 0),
    Case(SMOLLM2, False, 1, LORA_RANK),
    Case(DISTILGPT2, False, 2, LORA_RANK),
    Case(SMOLLM2, True, 2, 0),
]


class Clock(plait.Callback):
    def on_start(self, run: plait.RunState) -> None:
        print("clock", time.monotonic(), flush=True)

    def on_step(self, run: plait.RunState, metrics: dict[str, float]) -> None:
        self.on_start(run)


def plait_command(case: Case, data: Path, output: str) -> list[str]:
    settings = {"model.name": case.name, "data.train": data, "output.dir": output, "layout.data": case.ranks}
    settings |= {"train.batch_size": BATCH_SIZE, "train.device": "cpu", "train.callbacks": f"{__file__}:Clock"}
    settings |= {"model.lora.rank": case.lora_rank} if case.lora_rank else {}
    return [*PLAIT, "train", *(f"{key}={value}" for key, value in settings.items())]


def trainer_command(python: str, case: Case, data: Path, output: str) -> list[str]:
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={case.ranks}"]
    script = ["-m", "benchmarks.peers.short_script", case.name, data, output, BATCH_SIZE // case.ranks, case.lora_rank]
    return [python, *(torchrun if case.ranks > 1 else []), *map(str, script)]


def first_step(command_for: Callable[[Case, Path, str], list[str]], case: Case, data: Path) -> list[float]:
    """Return the seconds until the first step begins and until it ends, and kill the run."""
    with tempfile.TemporaryDirectory(dir=data.parent) as folder, Path(folder, "log").open("w") as log:
        command, began = command_for(case, data, f"{folder}/run"), time.monotonic()
        with psutil.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            try:
                clocks = (line for line in process.stdout if line.startswith("clock "))
                seconds = [float(line.split()[1]) - began for line in islice(clocks, 2)]
            finally:
                for each in [process, *process.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                process.stdout.read()  # it ends once all of them have gone
        if len(seconds) < 2:
            raise SystemExit(Path(log.name).read_text())
        return seconds


def seconds_to_answer(arguments: list[str], exit_code: int) -> float:
    began = time.monotonic()
    done = subprocess.run([*PLAIT, *arguments], env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode != exit_code:
        raise SystemExit(done.stderr)
    return time.monotonic() - began


def time_answers() -> None:
    for argument, exit_code in (("--help", 0), ("train.stpes=3", 2), ("layout.zero=7", 2)):
        commands = ("train", "plan", "check", "preview", "eval")
        slowest = max(seconds_to_answer([each, f"model.name={DISTILGPT2}", argument], exit_code) for each in commands)
        print(f"{argument} is answered within {slowest:.2f} s by {', '.join(commands)} (goal: 1 s).")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--peers-python", default=sys.executable, help="the Python that runs the Trainer script")
    parser.add_argument("--rounds", type=int, default=2, help="the median counts")
    parser.add_argument("--all", action="store_true", help=f"all {len(ALL_CASES)} cases, in place of {len(CASES)}")
    options = parser.parse_args()
    cases = ALL_CASES if options.all else CASES
    contestants = [plait_command, partial(trainer_command, options.peers_python)]
    # Not the system's temporary folder, which may lie in memory.
    with tempfile.TemporaryDirectory(prefix=".startup-", dir=".") as folder:
        ENVIRONMENT["PLAIT_CACHE"], data = str(Path(folder, "cache").absolute()), Path(folder, "rows.jsonl")
        rows = ({"prompt": f"What is {row} plus one?", "completion": f" It is {row + 1}."} for row in range(ROWS))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        # Trainer has no caches of its own, so one start of it warms all that plait's starts haven't.
        for case in dict.fromkeys(case._replace(is_folder=False) for case in cases):
            first_step(plait_command, case, data)
        first_step(contestants[1], CASES[1], data)

        print("| model | from | ranks | trains | begins: plait | Trainer | ends: plait | Trainer |")
        print("| --- " * 8 + "|")
        for case in cases:
            starts: dict[object, list[list[float]]] = {each: [] for each in contestants}
            for number in range(options.rounds):
                for contestant in contestants[:: -1 if number % 2 else 1]:
                    starts[contestant].append(first_step(contestant, case, data))
            medians = (median(start[moment] for start in own) for moment in (0, 1) for own in starts.values())
            print(f"| {case} | {' | '.join(f'{seconds:.2f}' for seconds in medians)} |", flush=True)
    time_answers()


if __name__ == "__main__":
    main()

"""Read the contestants' metrics.jsonl files, and tabulate them."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.contestants import PLAIT


@dataclass(frozen=True)
class Run:
    tokens_per_second: float
    peak_mib: float
    first_loss: float
    last_loss: float
    stalled: bool


def read_run(metrics: Path, tokens_per_step: list[int], warm_up: int) -> Run:
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    counted = [step["tokens"] for step in steps]
    if counted != tokens_per_step:
        raise SystemExit(f"{metrics} counts {counted} tokens a step, but the rows hold {tokens_per_step}")
    timed = steps[warm_up:]
    rates = [step["tokens"] / step["seconds"] for step in timed]
    return Run(
        tokens_per_second=sum(step["tokens"] for step in timed) / sum(step["seconds"] for step in timed),
        peak_mib=steps[-1]["peak_memory"] / 2**20,
        first_loss=steps[0]["loss"],
        last_loss=steps[-1]["loss"],
        # torch.compile may recompile for a new shape after the warm-up, which would understate a peer.
        stalled=min(rates) < max(rates) / 3,
    )


def table(results: dict[str, list[Run]]) -> str:
    speed = {name: median(run.tokens_per_second for run in runs) for name, runs in results.items()}
    memory = {name: median(run.peak_mib for run in runs) for name, runs in results.items()}
    line = "{:<20}{:>5}{:>22}{:>22}{:>12}{:>11}".format
    lines = [line("", "runs", "tokens/s (min-max)", "peak MiB (min-max)", "first loss", "last loss")]
    for name, runs in results.items():
        speeds = _spread([run.tokens_per_second for run in runs])
        peaks = _spread([run.peak_mib for run in runs])
        first, last = runs[0].first_loss, runs[0].last_loss
        lines.append(line(name, len(runs), speeds, peaks, f"{first:.3f}", f"{last:.3f}"))

    peers = [name for name in results if name != PLAIT]
    fastest = max(peers, key=speed.__getitem__)
    leanest = min(peers, key=memory.__getitem__)
    lines.append(f"{PLAIT}: {speed[PLAIT] / speed[fastest]:.2f}x the tokens/s of the fastest peer, {fastest}")
    lines.append(f"{PLAIT}: {memory[PLAIT] / memory[leanest]:.2f}x the memory of the leanest peer, {leanest}")
    lines += [
        f"warning: {name} stalled in a timed step (a recompilation, or a busy machine); don't quote this race"
        for name, runs in results.items()
        if any(run.stalled for run in runs)
    ]
    return "\n".join(lines)


def _spread(values: list[float]) -> str:
    return f"{median(values):.0f} ({min(values):.0f}-{max(values):.0f})"

"""The table of a race."""

from statistics import median

from benchmarks.contestants import ONE_RANK, PLAIT
from benchmarks.runner import Run


def table(results: dict[str, list[Run]], flops: float, best_rate: float, tolerance: float) -> str:
    """`flops` are those of the timed steps, and `tolerance` is how far a loss may lie from plait's, as a share."""
    speed = {name: median(run.tokens_per_second for run in runs) for name, runs in results.items()}
    memory = {name: median(run.peak_mib for run in runs) for name, runs in results.items()}
    gaps = {name: max(_loss_gap(run, results[PLAIT][0]) for run in runs) for name, runs in results.items()}
    line = "{:<26}{:>5}{:>18}{:>18}{:>20}{:>10}".format
    lines = [line("median (min-max)", "runs", "tokens/s", "utilisation %", "peak MiB", "loss gap")]
    for name, runs in results.items():
        speeds = spread([run.tokens_per_second for run in runs])
        shares = spread([100 * flops / sum(run.seconds) / best_rate for run in runs])
        lines.append(line(name, len(runs), speeds, shares, spread([run.peak_mib for run in runs]), f"{gaps[name]:.3%}"))

    peers = [name for name in results if not name.startswith(PLAIT)]
    if ONE_RANK in results:
        lines.append(f"{PLAIT}: {speed[PLAIT] / speed[ONE_RANK]:.2f}x the tokens/s of one rank with one thread")
    for own in (name for name in results if peers and name not in peers):
        fastest, leanest = max(peers, key=speed.__getitem__), min(peers, key=memory.__getitem__)
        lines.append(f"{own}: {speed[own] / speed[fastest]:.2f}x the tokens/s of the fastest peer, {fastest}")
        if "Trainer" in peers and fastest != "Trainer":
            lines.append(f"{own}: {speed[own] / speed['Trainer']:.2f}x the tokens/s of Trainer")
        lines.append(f"{own}: {memory[own] / memory[leanest]:.2f}x the memory of the leanest peer, {leanest}")
        if "Trainer" in peers and leanest != "Trainer":
            lines.append(f"{own}: {memory[own] / memory['Trainer']:.2f}x the memory of Trainer")
    lines += [
        f"warning: {name} stalled in a timed step (a recompilation, or a busy machine); don't quote this race"
        for name, runs in results.items()
        if any(run.stalled for run in runs)
    ]
    lines += [
        f"warning: the losses of {name} differ from plait's by over {tolerance:.1%}; it doesn't do the same work"
        for name, gap in gaps.items()
        if not gap <= tolerance
    ]
    return "\n".join(lines)


def spread(values: list[float]) -> str:
    return f"{median(values):.0f}" + (f" ({min(values):.0f}-{max(values):.0f})" if len(values) > 1 else "")


def _loss_gap(run: Run, reference: Run) -> float:
    return max(abs(own / other - 1) for own, other in zip(run.losses, reference.losses, strict=True))

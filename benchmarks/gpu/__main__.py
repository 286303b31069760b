"""Race plait against its peers on one GPU: bf16 compute, fp32 master weights, and no network."""

import argparse
import multiprocessing
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from statistics import median

import torch

from benchmarks.contestants import PLAIT
from benchmarks.gpu.contestants import LINE_UPS
from benchmarks.gpu.entry import WARM_UP, Run, take_part
from benchmarks.gpu.workloads import WORKLOADS, Workload
from benchmarks.workloads import Row


def race(steps: dict[str, list[list[Row]]], only: list[str] | None) -> Iterator[tuple[str, dict[str, Run | None]]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.gpu.entry", "transformers.trainer"])
    entries = {}
    for name in steps:
        for contestant in LINE_UPS[name]:
            if contestant.missing:
                print(f"{name}: {contestant.name} stays out, without {', '.join(contestant.missing)}")
            elif not only or contestant.name in only:
                line, theirs = context.Pipe()
                process = context.Process(target=take_part, args=(contestant, WORKLOADS[name], steps[name], theirs))
                process.start()
                theirs.close()
                entries[name, contestant.name] = process, line
    try:
        for _, line in entries.values():
            line.poll(None)
        for name in steps:
            yield name, {who: _turn(*entry) for (where, who), entry in entries.items() if where == name}
    finally:
        for process, _ in entries.values():
            process.kill()


def _turn(process: BaseProcess, line: Connection) -> Run | None:
    """`None` if it has failed, which its process has shown."""
    run = None
    with suppress(EOFError, ConnectionError):
        line.recv()
        line.send("go")
        run = line.recv()
    process.kill()
    process.join()
    return run


def table(workload: Workload, steps: list[list[Row]], runs: dict[str, Run | None], peak_tflops: float) -> str:
    tokens = [sum(len(row["input_ids"]) for row in rows) for rows in steps[WARM_UP:]]
    shares = [100 * workload.flops(rows) / (peak_tflops * 1e12) for rows in steps[WARM_UP:]]
    line = "{:<24}{:>24}{:>20}{:>20}{:>12}{:>11}".format
    lines = [line("median (min-max)", "tokens/s", "utilisation, %", "peak GiB", "first loss", "last loss")]
    speed, memory = {}, {}
    for name, run in runs.items():
        if run is None:
            lines.append(f"{name} failed")
            continue
        rates, used = ([work / took for work, took in zip(each, run.seconds, strict=True)] for each in (tokens, shares))
        peaks = [peak / 2**30 for peak in run.peaks]
        speed[name], memory[name] = median(rates), median(peaks)
        losses = (f"{run.losses[step]:.3f}" for step in (0, -1))
        lines.append(line(name, _spread(rates, 0), _spread(used, 1), _spread(peaks, 1), *losses))
    if PLAIT in speed and (peers := speed.keys() - {PLAIT}):
        fastest, leanest = max(peers, key=speed.__getitem__), min(peers, key=memory.__getitem__)
        lines.append(f"{PLAIT}: {speed[PLAIT] / speed[fastest]:.2f}x the tokens/s of the fastest peer, {fastest}")
        lines.append(f"{PLAIT}: {memory[PLAIT] / memory[leanest]:.2f}x the memory of the leanest peer, {leanest}")
    return "\n".join(lines)


def _spread(values: list[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--races", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--only", nargs="+", choices=[contestant.name for contestant in LINE_UPS["full"]])
    parser.add_argument("--steps", type=int, default=4, help="timed steps in a run (default: 4)")
    parser.add_argument("--peak", type=float, default=989, help="the GPU's bf16 TFLOP/s (default: 989, an H100's)")
    options = parser.parse_args()
    if options.steps < 1 or options.peak <= 0:
        parser.error("--steps and --peak must be positive")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU; its settings are for one of 80 GB")
    print(torch.cuda.get_device_name())
    for package in ("torch", "transformers", "accelerate", "peft", "liger_kernel", "trl"):
        with suppress(PackageNotFoundError):
            print(package, version(package))
    steps = {name: WORKLOADS[name].steps(WARM_UP + options.steps) for name in options.races}
    has_failed = False
    for name, runs in race(steps, options.only):
        print(f"\n{name}\n{table(WORKLOADS[name], steps[name], runs, options.peak)}", flush=True)
        has_failed |= None in runs.values()
    raise SystemExit(has_failed)


if __name__ == "__main__":
    main()

"""How long a save in the background holds training up, beside one that blocks."""

import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

import plait
from benchmarks.workloads import MODEL, RANKS

ROUNDS = 5


def time_saves(folder: Path) -> dict[bool, list[float]]:
    engine = plait.Engine(MODEL, layout=plait.Layout(data=RANKS, zero=3), optimizer=torch.optim.AdamW, device="cpu")
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for number in range(ROUNDS):
        for wait in (False, True):
            engine.step({"input_ids": torch.arange(RANKS * 256).view(RANKS, 256)})
            began = time.perf_counter()
            saving = engine.save(folder / f"{number}-{wait}", wait=wait)
            dist.barrier()  # training waits for the slowest
            seconds[wait].append(time.perf_counter() - began)
            saving.wait()
    return seconds


def main() -> None:
    # Not the system's temporary folder, which may lie in memory.
    with tempfile.TemporaryDirectory(prefix=".saves-", dir=".") as folder:
        seconds = plait.launch(time_saves, RANKS, Path(folder), device="cpu")
    for wait, name in ((True, "a blocking save takes"), (False, "one in the background pauses training for")):
        print(f"{name} {median(seconds[wait]):.2f} s ({min(seconds[wait]):.2f}-{max(seconds[wait]):.2f})")
    print(f"that is {median(seconds[False]) / median(seconds[True]):.2f} times as long")


if __name__ == "__main__":
    main()

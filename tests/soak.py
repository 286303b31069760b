"""Kill a rank or the whole job at random moments, and hold the outcome against an unbroken run. `make soak` runs it."""

import argparse
import random
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

import plait
from tests.support.models import save_with_tokenizer
from tests.support.runs import (
    DROPOUT,
    PLAIT,
    as_arguments,
    assert_same_run,
    kill_all,
    ranks_of,
    small_run,
    started,
    status_of,
    wait_until,
)

MOMENTS = ("starting", "training", "training", "saving", "saving")


def soak(folder, kills, seed):
    """Returns how many kills hit what, and when. The run has no end until the last, so that every kill finds it."""
    draw, run, hits = random.Random(seed), folder / "run", Counter()
    settings = small_run(save_with_tokenizer(folder / "model"), folder) | {
        "model.config": DROPOUT,
        "layout": {"data": 2, "zero": 3},
        "train.steps": 10**6,
        "optimizer.lr": 1e-3,
        "optimizer.schedule": "constant",
        "output.save_every": 3,
    }

    def written():
        return (run / "metrics.jsonl").stat().st_mtime_ns if (run / "metrics.jsonl").exists() else 0

    for _ in range(kills):
        moment, victim, before = draw.choice(MOMENTS), draw.choice(["job", 0, 1]), written()
        with started([*PLAIT, "train", *as_arguments(settings)]) as process:
            wait_until(lambda: len(ranks_of(process)) == 2, process)
            ranks = ranks_of(process)
            if moment != "starting":
                wait_until(lambda: written() != before, process)  # noqa: B023
            time.sleep(draw.uniform(0, 1))
            if moment == "saving":
                wait_until(lambda: any(run.glob("checkpoints/.*.partial")), process)
                time.sleep(draw.uniform(0, 0.1))
            with suppress(psutil.NoSuchProcess):
                kill_all(process) if victim == "job" else ranks[victim].kill()
            said = process.communicate(timeout=30)[1]
        assert "is damaged" not in said, said
        assert victim == "job" or f"Rank {victim} was killed" in said, said
        is_mid_save = any(run.glob("checkpoints/.*.partial")) and written() != before
        phase = "in a save" if is_mid_save else "while starting" if written() == before else "while training"
        hits[f"{'the job' if victim == 'job' else 'a rank'}, {phase}"] += 1

    settings["train.steps"] = max((int(path.name[5:]) for path in run.glob("checkpoints/step-*")), default=0) + 4
    assert_same_run(plait.train(settings), plait.train(settings | {"output.dir": folder / "unbroken"}))
    assert [path.name.startswith("step-") for path in (run / "checkpoints").iterdir()] == [True, True]
    return hits


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="plait-soak-") as temporary:
        for kind, count in sorted(soak(Path(temporary), options.kills, options.seed).items()):
            print(f"{count:3} kills of {kind}")
        print(f"After {status_of(Path(temporary, 'run'))['saved_step']} steps the run is bit-equal to an unbroken one.")

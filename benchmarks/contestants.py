"""Who races, and with which settings."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from workloads import LEARNING_RATE, MODEL, RANKS, ROWS_PER_STEP

PLAIT = "plait"
COMPILE = ("--arguments", '{"torch_compile": true}')

# The fastest of those tried on two AMD EPYC cores: micro-batches of 1, 2 and 4 rows, sdpa and eager attention,
# DDP's bucket view and torch.compile. They are not the leanest, so Trainer also enters at its smallest micro-batch.
PEERS = {
    "full": {
        "Trainer": ("trainer", "--micro-batch=4", "--bucket-view", *COMPILE),
        "Trainer (lean)": ("trainer", "--micro-batch=1", "--bucket-view", *COMPILE),
        "SFTTrainer": ("trl", "--micro-batch=1", "--bucket-view"),
    },
    "instructions": {
        "Trainer": ("trainer", "--micro-batch=2", "--bucket-view", *COMPILE),
        "Trainer (lean)": ("trainer", "--micro-batch=1", "--bucket-view"),
        "SFTTrainer": ("trl", "--micro-batch=4"),
    },
}


@dataclass(frozen=True)
class Contestant:
    name: str
    python: str
    # What follows torchrun's own options, given the rows file and a new output folder.
    arguments: Callable[[Path, Path], list[str]]
    # An entry that is there for its memory runs only once, to keep the race short.
    memory_only: bool = False


def line_up(workload: str, steps: int, peers_python: str) -> list[Contestant]:
    peers = [_peer(name, settings, peers_python) for name, settings in PEERS[workload].items()]
    return [_plait(steps), *peers]


def _plait(steps: int) -> Contestant:
    def arguments(rows: Path, output: Path) -> list[str]:
        settings = {
            "model.name": MODEL,
            "data.train": rows,
            "data.shuffle": "false",
            "layout.data": RANKS,
            "train.batch_size": ROWS_PER_STEP,
            "train.steps": steps,
            "train.precision": "fp32",
            "train.device": "cpu",
            "optimizer.lr": LEARNING_RATE,
            "optimizer.schedule": "constant",
            "output.dir": output,
        }
        return ["-m", "plait", "train", *(f"{key}={value}" for key, value in settings.items())]

    return Contestant(PLAIT, sys.executable, arguments)


def _peer(name: str, settings: tuple[str, ...], python: str) -> Contestant:
    def arguments(rows: Path, output: Path) -> list[str]:
        library, *options = settings
        return [str(Path(__file__).with_name("peer.py")), library, str(rows), str(output), *options]

    return Contestant(name, python, arguments, memory_only=name.endswith("(lean)"))

"""The races: the model and rows of each, who takes part, and with which settings."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import (
    LEARNING_RATE,
    RANKS,
    ROWS_PER_STEP,
    Row,
    distilgpt2,
    fresh_llama,
    full_rows,
    instruction_rows,
)

PLAIT = "plait"
COMPILE = ("--arguments", '{"torch_compile": true}')


@dataclass(frozen=True)
class Race:
    model: Callable[[Path], str]
    """Given a folder to work in, a name that every contestant can load."""
    rows: Callable[[int], list[Row]]
    axis: str
    peers: dict[str, tuple[str, ...]]
    """Each one's script in peers/, and its options."""


# The peers' settings are the fastest of those that docs/performance.md lists as tried. They are not the leanest, so
# Trainer also enters at its smallest micro-batch.
RACES = {
    "full": Race(
        distilgpt2,
        full_rows,
        "data",
        {
            "Trainer": ("trainer", "--micro-batch=4", "--bucket-view", *COMPILE),
            "Trainer (lean)": ("trainer", "--micro-batch=1", "--bucket-view", *COMPILE),
            "SFTTrainer": ("trainer", "--trl", "--micro-batch=1", "--bucket-view"),
        },
    ),
    "instructions": Race(
        distilgpt2,
        instruction_rows,
        "data",
        {
            "Trainer": ("trainer", "--micro-batch=2", "--bucket-view", *COMPILE),
            "Trainer (lean)": ("trainer", "--micro-batch=1", "--bucket-view"),
            "SFTTrainer": ("trainer", "--trl", "--micro-batch=4"),
        },
    ),
    "tensor": Race(fresh_llama, full_rows, "tensor", {"torch": ("torch_tensor", "--micro-batch=2")}),
    "pipeline": Race(
        distilgpt2,
        full_rows,
        "pipeline",
        {
            "DeepSpeed": ("deepspeed_pipeline", "--micro-batch=1", "--first-stage=6"),
            "DeepSpeed, compiled": ("deepspeed_pipeline", "--micro-batch=1", "--first-stage=5", "--compile"),
        },
    ),
}


@dataclass(frozen=True)
class Contestant:
    name: str
    python: str
    # What follows torchrun's own options, given the model, the rows file and a new output folder.
    arguments: Callable[[str, Path, Path], list[str]]
    # An entry that is there for its memory runs only once, to keep the race short.
    memory_only: bool = False


def line_up(race: Race, steps: int, peers_python: str) -> list[Contestant]:
    return [_plait(race.axis, steps), *(_peer(name, settings, peers_python) for name, settings in race.peers.items())]


def _plait(axis: str, steps: int) -> Contestant:
    def arguments(model: str, rows: Path, output: Path) -> list[str]:
        settings = {
            "model.name": model,
            "data.train": rows,
            "data.shuffle": "false",
            f"layout.{axis}": RANKS,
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
    def arguments(model: str, rows: Path, output: Path) -> list[str]:
        script, *options = settings
        return ["-m", f"benchmarks.peers.{script}", model, str(rows), str(output), *options]

    return Contestant(name, python, arguments, memory_only=name.endswith("(lean)"))

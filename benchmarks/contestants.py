"""Who races, and with which settings."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from workloads import LEARNING_RATE, MODEL, RANKS, ROWS_PER_STEP

PLAIT = "plait"
COMPILE = ("--arguments", '{"torch_compile": true}')

# Tokens/s and peak MiB of the settings tried, on two AMD EPYC cores. Each is one run of one to three timed
# steps, so a difference under 5% may be noise. Attention is sdpa unless stated; "view" is --bucket-view.
#
#                                      full rows     instructions
#   trainer  micro-batch 4             182  3445
#            4, view, compiled         203  3062
#            2, view                                 134  2907
#            2, view, eager            185  3243
#            2, view, compiled                       145  2762
#            1                                       118  2802
#            1, view                   181  2821
#            1, view, compiled         170  2707
#   trl      micro-batch 4             104  4671     126  3078
#            4, view, eager                          122  3137
#            4, view, compiled                       slower, and still compiling in its second step
#            2, view                                 107  2883
#            1, view                   137  2694
#
# The fastest settings are not always the leanest, so Trainer also enters at its smallest micro-batch.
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

"""Runs a command on emulated GPUs: python -m tests.emulator --gpus 2 plait train recipe.yaml"""

import argparse
import os

from tests import emulator

parser = argparse.ArgumentParser("python -m tests.emulator", description=__doc__)
parser.add_argument("--gpus", type=int, default=4)
parser.add_argument("command", nargs=argparse.REMAINDER, help="without one, the emulator is only built")
given = parser.parse_args()
if not emulator.can_run():
    parser.error("The emulator needs a CPU build of torch, and this is a CUDA build.")
environment = os.environ | emulator.environment(given.gpus)
if given.command:
    os.execvpe(given.command[0], given.command, environment)

"""Running on real or emulated GPUs, and counting what costs time on real ones."""

import sys
import warnings
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from plait.self_test import passes_self_test
from tests import emulator
from tests.support import pool
from tests.support.models import tiny

HALF_PRECISIONS = [("bf16", 5e-2), ("fp16", 5e-3)]
"""Precisions, each with its tolerance."""


def on_gpus(function, ranks=2, self_tests=True):
    """Run `function` on ranks with GPUs.

    On the emulator the kernels' self-tests take longer than a few steps. A test that isn't about the kernels can turn
    them off there, so that every fast path runs untested.
    """

    def run():
        if emulator.is_on() and not self_tests:
            _pass_all_self_tests()
        return function()

    return pool.launch(run, ranks, device="cuda")


def _pass_all_self_tests():
    """The pool undoes this after the call."""
    for name, module in list(sys.modules.items()):
        if name.startswith("plait.") and vars(module).get("passes_self_test") is passes_self_test:
            module.passes_self_test = lambda *args, **kwargs: True


def tiny_with_head_dim(width, family="llama", **changes):
    """Flash attention takes multiples of 8."""
    sizes = {"hidden_size": 6 * width} if family in ("gpt2", "gpt_neox") else {"head_dim": width}
    return tiny(family, **sizes, **changes)


def host_syncs(work):
    """The file and line of each wait for the GPU."""
    counted = emulator.library().waits() if emulator.is_on() else None
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    places = [f"{Path(each.filename).name}:{each.lineno}" for each in caught if "synchronizing" in str(each.message)]
    # A warning reaches Python only from some of torch's entry points.
    return places if counted is None else places + ["?"] * (emulator.library().waits() - counted - len(places))


def launches(work):
    """The number of kernels and asynchronous copies."""
    if emulator.is_on():
        before = emulator.library().launches()
        work()
        return emulator.library().launches() - before
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        work()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in recording.events())

"""Trying a GPU kernel before its first use. The twin runs on the CPU, so its probes never meet these."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from plait import fast_paths, seeds
from plait.errors import first_line
from plait.kernels import selective_checkpoint

log = logging.getLogger("plait")


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """In the middle of a pass, compute gradients that neither its random numbers nor its recompute notice."""
    as_they_are = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    unnoticed = seeds.keyed("probe", device=device)
    with (
        unnoticed,
        torch.inference_mode(False),
        torch.enable_grad(),
        as_they_are,
        selective_checkpoint.paused(),
        fast_paths.recording(),
    ):
        yield


def passes_self_test(what: str, trial: Callable[[], bool], device: torch.device) -> bool:
    """Whether `trial` finds a fast path right. If not, the log says that it is off."""
    try:
        with isolated(device):
            if trial():
                return True
        reason = "it differs from the stock code"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an old GPU, a missing compiler: any of them only costs speed
        reason = first_line(error).rstrip(".")
    fast_paths.record_failure(what, f"its trial has failed: {reason}")
    log.warning("%s is off: %s.", what, reason)
    return False


def is_close(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())

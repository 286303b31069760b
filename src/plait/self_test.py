"""Testing a kernel against torch's plain code before its first use.

The probe runs the tiny model on the CPU in fp64, so it never meets the kernels of a GPU or of oneDNN.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from plait import fast_paths, seeds
from plait.errors import first_line

log = logging.getLogger("plait")


def passes_self_test(path: str, test: Callable[[], bool], device: torch.device) -> bool:
    """Return whether `test` finds a fast path right. If it doesn't, warn that the path is off."""
    try:
        with isolated(device):
            if test():
                return True
        reason = "it differs from the stock code"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an old GPU, a missing compiler: any of them only costs speed
        reason = first_line(error).rstrip(".")
    fast_paths.record_failure(path, f"its trial has failed: {reason}")
    log.warning("%s is off: %s.", path, reason)
    return False


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Compute gradients in the middle of a pass, without touching its random state, saved tensors or fast-path record.

    Code that calls attention in here must also pause selective activation checkpointing.
    """
    with (
        seeds.keyed("probe", device=device),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
        fast_paths.recording(),
    ):
        yield


def is_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """Return whether the difference's norm is within `tolerance` of the expected norm."""
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())

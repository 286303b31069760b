"""How many FLOPs a second a device can do: its data sheet's peak, or else what its matmuls are measured to reach."""

import hashlib
import platform
import time
from collections.abc import Callable
from functools import cache
from itertools import count

import torch

from plait.config.hardware import gpu_named
from plait.cpu import onednn, threads
from plait.resolve.probe.cache import cached

_SECONDS_A_TRIAL = 0.25
_SHAPE_ON_GPUS = (4096, 4096)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """On the CPU it is the rate of this process's threads. A measurement is kept on disk with the probe's results."""
    if device.type == "cpu":
        # Machines that share a home folder may have different processors.
        return _measured(device, dtype, f"{platform.node()} with {torch.get_num_threads()} threads")
    if gpu := gpu_named(name := torch.cuda.get_device_name(device)):
        return gpu.narrow_flops if dtype.itemsize == 2 else gpu.wide_flops
    return _measured(device, dtype, name)


@cache
def _measured(device: torch.device, dtype: torch.dtype, name: str) -> float:
    key = hashlib.sha256(repr(("matmuls", name, dtype, torch.__version__)).encode()).hexdigest()
    return cached(key, (), lambda: matmul_rate(device, dtype, _undisturbed), is_kept=lambda _: True)


def fastest(work: Callable[[], object], device: torch.device) -> float:
    """Return the seconds of the best of many tries, which is the one that other programs have disturbed least."""
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds[1:]) < _SECONDS_A_TRIAL:
        began = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def _undisturbed(work: Callable[[], object], device: torch.device) -> float:
    """On a busy machine every try may be interrupted, but the CPU time leaves out what other programs have taken."""
    counted, began = count(), time.process_time()
    seconds = fastest(lambda: (work(), next(counted)), device)
    at_once = min(torch.get_num_threads(), threads.processors())
    own = (time.process_time() - began) / next(counted) / at_once
    return min(seconds, own) if own and device.type == "cpu" else seconds


def matmul_rate(device: torch.device, dtype: torch.dtype, timed: Callable[..., float] = fastest) -> float:
    """Measure the FLOP/s of a linear layer's three matmuls. The caller's random state is left alone."""
    tokens, width = (256 * torch.get_num_threads(), 768) if device.type == "cpu" else _SHAPE_ON_GPUS
    generator = torch.Generator(device)
    states, grad_outputs, weight = (
        torch.randn(rows, width, generator=generator, device=device, dtype=dtype) for rows in (tokens, tokens, width)
    )

    def multiply() -> object:
        return (
            onednn.matmul(states, weight.T),
            onednn.matmul(grad_outputs, weight),
            onednn.matmul_transposed(grad_outputs, states),
        )

    return 6 * tokens * weight.numel() / timed(multiply, device)

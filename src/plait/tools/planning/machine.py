"""This machine as hardware to plan for, measured in about a second."""

import time
from collections.abc import Callable
from dataclasses import replace

import torch

from plait.distributed import host, memory
from plait.kernels import onednn
from plait.tools.planning.hardware import GPUS, HERE, Hardware, gpu_with

_SECONDS_A_TRIAL = 0.25
_SOCKET_COPIES = 20
"""Sending a byte over gloo and receiving another takes a core as long as moving so many through memory."""


def measure_hardware(device: str, dtype: torch.dtype) -> Hardware:
    return _gpus(dtype) if device == "cuda" else _cores(dtype)


def _cores(dtype: torch.dtype) -> Hardware:
    """All are measured at once, since they may share caches, memory and even their arithmetic."""
    cores, total = torch.get_num_threads(), host.host_memory().total
    flops, bandwidth = (rate / cores for rate in _rates(torch.device("cpu"), dtype, tokens=256 * cores, width=768))
    return Hardware(
        name=HERE,
        description=f"this machine's {cores} core(s), each measured at {flops / 1e9:,.0f} GFLOP/s",
        device="cpu",
        memory=total,
        narrow_flops=flops,
        wide_flops=flops,
        bandwidth=bandwidth,
        link=bandwidth / _SOCKET_COPIES,
        network=bandwidth / _SOCKET_COPIES,
        host_link=bandwidth / 2,
        host_memory=total,
        per_machine=cores,
    )


def _gpus(dtype: torch.dtype) -> Hardware:
    """Links can't be measured by one process, so they are those of the table's nearest GPU."""
    device, count = torch.device("cuda", 0), torch.cuda.device_count()
    title, capacity = torch.cuda.get_device_name(device), memory.capacity(device)
    like = next((gpu for name, gpu in GPUS.items() if name in title.lower()), gpu_with(0))
    flops, bandwidth = _rates(device, dtype, tokens=4096, width=4096)
    return replace(
        like,
        name=HERE,
        description=f"this machine's {title}, measured at {flops / 1e12:,.0f} TFLOP/s, with the links of {like.name}",
        memory=capacity,
        narrow_flops=flops,
        wide_flops=flops,
        bandwidth=bandwidth,
        host_memory=host.host_memory().total / count,
        per_machine=count,
    )


def _rates(device: torch.device, dtype: torch.dtype, tokens: int, width: int) -> tuple[float, float]:
    """Of a linear layer's three products, and of passes over tensors that no cache holds."""
    states, slopes = torch.randn(2, tokens, width, device=device).to(dtype)
    weight = torch.randn(width, width, device=device).to(dtype)
    total, term = torch.ones(2, 2**24 if device.type == "cpu" else 2**26, device=device)

    def multiply() -> object:
        return onednn.matmul(states, weight.T), onednn.matmul(slopes, weight), onednn.matmul_transposed(slopes, states)

    flops = 6 * tokens * weight.numel() / _fastest(multiply, device)
    return flops, 3 * total.nbytes / _fastest(lambda: total.add_(term), device)


def _fastest(work: Callable[[], object], device: torch.device) -> float:
    """The best of many tries is the one that other programs have disturbed least."""
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds[1:]) < _SECONDS_A_TRIAL:
        began = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - began)
    return min(seconds)

"""Replaying decode steps as CUDA graphs, which spares the host the model's Python code and its launches.

A graph holds the addresses of the weights and of the KV cache, so it lasts for one batch of one call. Each is compared
with the eager step before it is used.
"""

import gc
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from plait import compat, fast_paths
from plait.fast_paths import FastPath
from plait.self_test import is_close, passes_self_test

log = logging.getLogger("plait")

_TOLERANCE = 0.05
"""A graph has the kernels of the eager step, but some of those add in no fixed order."""
_SYNC_ERROR = "synchronizing CUDA operation"
_SYNCS = "the model's forward waits for the GPU"

_broken: list[Any] = []
"""Graphs whose capture CUDA has invalidated. torch's allocator of pinned memory goes on pointing at them."""


@dataclass
class GraphStatus:
    """What an engine's earlier calls have found out."""

    has_worked: bool = False
    why_off: str | None = None


class DecodeGraphs:
    """The graphs of one batch, one for each shape of its steps. They never run at once, and so share their memory."""

    def __init__(self, status: GraphStatus, device: torch.device) -> None:
        self._status, self._device = status, device
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, shape: Hashable, step: Callable[[], Any]) -> Any:
        """Return the result of `step`, which must read all that changes from the device, and may run again."""
        if not fast_paths.applies(FastPath.DECODE_GRAPH, self._status.why_off):
            return step()
        if shape in self._graphs:
            graph, output = self._graphs[shape]
            graph.replay()
            fast_paths.record_run(FastPath.DECODE_GRAPH)
            return output.clone()
        # Libraries set up their workspaces and kernels at first use, which they can't during a capture.
        with _on_side_stream(self._device):
            expected = step()
        try:
            if passes_self_test(FastPath.DECODE_GRAPH, lambda: self._try(shape, step, expected), self._device):
                return expected
            self._status.why_off = "its trial has failed"
        except torch.OutOfMemoryError:
            log.warning("%s is off: there is no memory for it.", FastPath.DECODE_GRAPH)
            self._status.why_off = "there is no memory for it"
        return step()  # a wrong graph may have written into the KV cache

    @torch.no_grad()
    def _try(self, shape: Hashable, step: Callable[[], Tensor], expected: Tensor) -> bool:
        if not self._graphs:
            torch.cuda.empty_cache()  # a capture can use no cached memory, and can't free any, such as earlier graphs'
        graph = torch.cuda.CUDAGraph()
        try:
            with (
                _on_side_stream(self._device),
                _capturing(graph, self._pool, self._device),
                nullcontext() if self._status.has_worked else _refusing_syncs(),
            ):
                output = step()
        except RuntimeError as error:
            if _SYNC_ERROR not in str(error):
                raise
            log.info("%s is off: %s.", FastPath.DECODE_GRAPH, _SYNCS)
            self._status.why_off = _SYNCS
            return True  # such a model has no fault
        graph.replay()
        self._graphs[shape], self._status.has_worked = (graph, output), True
        # Scores that aren't finite are the search's to report.
        return is_close(output.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0), _TOLERANCE)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream, so all captures use one."""
    return torch.cuda.Stream(device)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    stream, current = _side_stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, this leaves the process able to go on after a capture has failed."""
    collects = gc.isenabled()
    graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's watchdog goes on querying its events
    gc.disable()  # a finalizer might call CUDA
    try:
        yield
    finally:
        try:
            with warnings.catch_warnings(action="ignore"):  # that a graph which an error has cut short is empty
                graph.capture_end()
        except RuntimeError:
            _recover(graph, pool, device)
            raise
        finally:
            if collects:
                gc.enable()


def _recover(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> None:
    """torch 2.11 leaves its allocator and its random generator in the state of capturing. A whole capture ends that."""
    _broken.append(graph)
    with suppress(RuntimeError):  # later versions have done it
        compat.end_allocating_to_pool(device, pool)
    whole = torch.cuda.CUDAGraph()
    whole.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device=device)
    whole.capture_end()


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    """Have torch raise before a sync reaches CUDA, which would invalidate the capture. This holds for all threads."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)

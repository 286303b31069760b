"""The two causes of memory that grows over a long run: kernels kept for every shape, and a fragmented heap."""

import ctypes
import os
import platform

import pytest
import torch

import plait
from plait import compat
from tests.support.models import tiny

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="it asks glibc 2.33"
)


def heap():
    """The bytes that glibc has handed out from its heap, and in mappings of their own."""

    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    counts = mallinfo().counts
    return counts[7], counts[4]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build has no oneDNN")
def test_a_launched_rank_keeps_no_kernel_for_every_shape(monkeypatch):
    def growth():
        weight, used = torch.ones(256, 256), []
        for lengths in (range(16, 80), range(80, 208)):
            for rows in lengths:
                compat.onednn_linear(torch.ones(rows, 256), weight, None)
            used.append(heap()[0])
        return used[1] - used[0]

    for name in [name for name in os.environ if name.endswith("CACHE_CAPACITY")]:
        monkeypatch.delenv(name)  # as in the command, which starts its ranks without importing the kernels
    assert plait.launch(growth, 1, device="cpu") < 2**20


@pytest.mark.parametrize(("optimizer", "is_mapped"), [(torch.optim.AdamW, True), (None, False)])
def test_large_tensors_stay_out_of_the_heap_once_an_engine_samples_and_trains(optimizer, is_mapped):
    def maps(size):
        before, large = heap()[1], torch.empty(size, dtype=torch.uint8)
        return heap()[1] - before >= len(large)

    def around_sampling():
        engine = plait.Engine(tiny(), optimizer=optimizer, device="cpu")
        before = maps(2**27)
        engine.generate([[3, 4]], max_new_tokens=1)
        return before, maps(2**29)  # more than the heap has free

    assert plait.launch(around_sampling, 1, device="cpu") == (False, is_mapped)

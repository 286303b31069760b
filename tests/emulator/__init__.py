"""CUDA devices for torch's CPU build, so that the GPU code runs without a GPU.

| file | stands in for |
| device.cpp | the allocator and the kernels: plain `cuda:N` tensors, computed by the CPU's kernels |
| runtime.py | `torch.cuda`: devices, streams, events, random state and pinned memory |
| graphs.py | CUDA graphs |
| nccl.py | NCCL, over gloo |
| functional_collectives.py | the collectives of DTensor |
| kernels.py | the operators that only CUDA has, Triton's launcher and inductor |
| grouped_mm.py | the kernels for the matmuls of experts |
| bnb.py | the CUDA backend of bitsandbytes |
| races.py | a sanitizer for streams |

This module imports no torch, since the library must be loaded first.
"""

import ctypes
import os
import subprocess
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from tests.support import startup

GPUS = "PLAIT_EMULATED_GPUS"
_LIBRARY = "PLAIT_EMULATOR"
_SOURCE = Path(__file__).with_name("device.cpp")


def is_on():
    return startup.is_on(__name__)


def can_run():
    """A CUDA build has kernels and an allocator of its own under the same keys."""
    return not (_torch_folder() / "lib" / "libtorch_cuda.so").exists()


def environment(gpus=4):
    """Builds the library. Every Python that starts with these variables has emulated GPUs."""
    own = {_LIBRARY: str(_model()), GPUS: str(gpus), "TRITON_INTERPRET": "1"}
    return startup.environment_with(__name__) | own


def start():
    startup.on_import("torch", before=library, after=_install)


@cache
def library():
    return ctypes.PyDLL(os.environ[_LIBRARY])


def _install():
    import torch._dynamo  # noqa: F401  # it would look for the real runtime's functions

    from tests.emulator import bnb, functional_collectives, graphs, kernels, nccl, runtime

    for part in (runtime, graphs, nccl, functional_collectives, kernels, bnb):
        part.install()


def _torch_folder():
    return Path(find_spec("torch").origin).parent


def _model():
    torch, built = _torch_folder(), _SOURCE.parents[2] / "build" / f"emulator-{version('torch')}.so"
    built.parent.mkdir(exist_ok=True)
    with FileLock(built.with_suffix(".lock")):
        if not built.exists() or built.stat().st_mtime < _SOURCE.stat().st_mtime:
            compiler = [os.environ.get("CXX", "g++"), "-std=c++20", "-O1", "-Wall", "-shared", "-fPIC"]
            linked = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*compiler, _SOURCE, "-isystem", torch / "include", *linked, "-o", built], check=True)
    return built

"""`torch.cuda` for emulated H100s. Work is done when its call returns, so streams only keep track of its order."""

import ctypes
import os
import threading
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests.emulator import GPUS, library

_PROPERTIES = SimpleNamespace(
    name="Emulated H100", total_memory=80 * 2**30, major=9, minor=0, multi_processor_count=132
)
_thread = threading.local()
_driver = SimpleNamespace(process=None)

sanitizer = None
"""The one of races.py, while it watches."""


def host_view(tensor):
    """The same memory as a CPU tensor, with no wait and no launch."""
    return torch.ops.emulator.host_view(tensor.detach())


class Event:
    """A vector clock: for each stream, how much of its work is known to come before this point."""

    def __init__(self, *_, **__):
        self.clock = {}

    def join(self, other):
        for stream, time in list(other.clock.items()):
            self.clock[stream] = max(time, self.clock.get(stream, 0))

    def record(self, stream=None):
        self.clock = dict((stream or current_stream()).clock)

    def wait(self, stream=None):
        (stream or current_stream()).join(self)

    def query(self):
        return True

    def synchronize(self):
        if library().count_wait():
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        HOST.join(self)


class Stream(Event):
    everyone = []  # noqa: RUF012

    def __init__(self, *_, **__):
        super().__init__()
        self.everyone.append(self)

    wait_event = wait_stream = Event.join

    @property
    def device(self):
        return torch.device("cuda", torch.cuda.current_device())

    def is_capturing(self):
        return False

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def __enter__(self):
        _entered().append(self)

    def __exit__(self, *_):
        _entered().pop()


HOST, DEFAULT = Stream(), Stream()


def _entered():
    return vars(_thread).setdefault("streams", [DEFAULT])


def current_stream(device=None):
    return _entered()[-1]


def _synchronize(device=None):
    everything = Event()
    for stream in Stream.everyone:
        everything.join(stream)
    everything.synchronize()


def _set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index
    if index >= int(os.environ[GPUS]):
        raise RuntimeError("CUDA error: invalid device ordinal")
    if index >= 0:
        library().set_device(index)


def _exchange_device(index):
    before = library().get_device()
    _set_device(index)
    return before


def _register(address, size, flags):
    library().pin(ctypes.c_void_p(address), ctypes.c_size_t(size))
    return 0


def _unregister(address):
    library().unpin(ctypes.c_void_p(address))
    return 0


def _starting_driver(function):
    """The driver doesn't survive a fork, so ranks can't come from a process that has started it."""

    def call(*args, **kwargs):
        _driver.process = _driver.process or os.getpid()
        if _driver.process != os.getpid():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        return function(*args, **kwargs)

    return call


def _is_available():
    if os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1":
        _driver.process = _driver.process or os.getpid()
    return True


def _resize_storage(storage, size, on_host=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return on_host(storage, size)
    if sanitizer:
        sanitizer.resize(storage, size)
    library().resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
    return storage


def _record_stream(tensor, stream):
    if sanitizer:
        sanitizer.record_stream(tensor, stream)


def _set_sync_debug_mode(mode):
    _driver.sync_debug_mode = mode
    library().warn_of_waits(mode not in (0, "default"))


def install():
    _driver.sync_debug_mode = 0
    library().launches.restype = library().waits.restype = ctypes.c_long
    library().count_wait.restype = ctypes.c_bool
    generator = torch.ops.emulator.generator()
    of_the_driver = {
        "init": lambda: None,
        "current_device": lambda: library().get_device(),
        "set_device": _set_device,
        "synchronize": _synchronize,
        "get_device_properties": lambda device=None: _PROPERTIES,
        "get_device_name": lambda device=None: _PROPERTIES.name,
        "get_device_capability": lambda device=None: (_PROPERTIES.major, _PROPERTIES.minor),
        "is_bf16_supported": lambda including_emulation=True: True,
        "mem_get_info": lambda device=None: (_PROPERTIES.total_memory,) * 2,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
        "cudart": lambda: SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister),
    }
    # dynamo tells these apart by their identity, so no two are the same function.
    others = {
        "is_available": _is_available,
        "device_count": lambda: int(os.environ[GPUS]),
        "_lazy_init": lambda: None,
        "_initialized": True,
        "is_initialized": lambda: True,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),
        "Event": Event,
        "Stream": Stream,
        "stream": lambda stream: stream or nullcontext(),
        "current_stream": current_stream,
        "default_stream": lambda device=None: DEFAULT,
        "is_current_stream_capturing": lambda: False,
        "manual_seed": lambda seed: generator.manual_seed(seed),
        "manual_seed_all": lambda seed: generator.manual_seed(seed),
        "set_sync_debug_mode": _set_sync_debug_mode,
        "get_sync_debug_mode": lambda: _driver.sync_debug_mode,
        # Memory isn't emulated, and tests of it are marked `real_gpu`.
        "memory_allocated": lambda device=None: 0,
        "memory_reserved": lambda device=None: 0,
        "max_memory_allocated": lambda device=None: 0,
        "reset_peak_memory_stats": lambda device=None: None,
        "empty_cache": lambda: None,
    }
    vars(torch.cuda).update({name: _starting_driver(each) for name, each in of_the_driver.items()} | others)
    torch.accelerator.current_stream = lambda device=None: current_stream()
    torch.version.cuda = "13.0"
    torch.UntypedStorage.resize_ = _resize_storage
    torch.Tensor.record_stream = _record_stream
    torch.empty(1).pin_memory()  # until something has been pinned, torch takes nothing for pinned

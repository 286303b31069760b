"""The fork server imports this once for all ranks. Nothing else may import it."""

import signal
import sys

from plait.cpu.imports import keep_imports_frozen, paused_gc

# transformers would import torchao, which starts CUDA's driver as it loads. No forked rank could then use a GPU.
sys.modules["torchao"] = None  # type: ignore[assignment]
on_interrupt = signal.getsignal(signal.SIGINT)
if on_interrupt is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches the server too, which would print a traceback
# Each rank's first collection would otherwise copy the pages that it shares with the others.
with keep_imports_frozen(), paused_gc("plait.training.fit"):
    import torch._dynamo  # noqa: F401

    import plait.training.fit  # noqa: F401
signal.signal(signal.SIGINT, on_interrupt)
del sys.modules["torchao"]

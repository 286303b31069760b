"""The fork server imports this once for all ranks. Nothing else may import it."""

import sys

from plait.cpu.imports import keep_imports_frozen, paused_gc

# transformers would import torchao, which starts CUDA's driver as it loads. No forked rank could then use a GPU.
sys.modules["torchao"] = None  # type: ignore[assignment]
keep_imports_frozen()  # or each rank's first collection would copy the pages that it shares with the others
with paused_gc("plait.training.fit"):
    import torch._dynamo  # noqa: F401

    import plait.training.fit  # noqa: F401
del sys.modules["torchao"]

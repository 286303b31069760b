"""The fork server imports this once for all ranks. Nothing else may import it."""

import atexit
import gc
import sys

# transformers would import torchao, which starts CUDA's driver as it loads. No forked rank could then use a GPU.
sys.modules["torchao"] = None  # type: ignore[assignment]
gc.disable()  # imports make many objects and no garbage
import torch._dynamo  # noqa: E402, F401

import plait.training.fit  # noqa: E402, F401

del sys.modules["torchao"]
gc.freeze()  # or each rank's first collection would copy the pages that it shares with the others
gc.enable()
atexit.register(gc.unfreeze)  # or Triton's bindings report all that is frozen as leaked

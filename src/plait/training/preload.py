"""The fork server imports this once for all ranks. Nothing else may import it."""

import atexit
import gc

gc.disable()  # imports make many objects and no garbage
import torch._dynamo  # noqa: E402, F401

import plait.training.trainer  # noqa: E402, F401

gc.freeze()  # or each rank's first collection would copy the pages that it shares with the others
gc.enable()
atexit.register(gc.unfreeze)  # or Triton's bindings report all that is frozen as leaked

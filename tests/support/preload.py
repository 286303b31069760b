"""What the fork server imports for the tests' ranks, beside plait's own list. Each rank would import it otherwise."""

import gc
from importlib import import_module
from importlib.util import find_spec
from pkgutil import iter_modules

import plait.training.preload  # noqa: F401  # it comes first, as it does for a user

gc.disable()  # imports make many objects and no garbage

import torch  # noqa: E402
import transformers  # noqa: E402

from plait.training import objectives, rl  # noqa: E402
from tests import emulator  # noqa: E402
from tests.support.models import FAMILIES  # noqa: E402

MODULES = (
    "peft",
    "pytest",
    "plait.cli.app",
    "plait.cli.display",
    "plait.tools.check.api",
    "plait.tools.check.on_device.run",
    "plait.tools.planner.api",
    "plait.training.api",
    *(f"{package.__name__}.{each.name}" for package in (objectives, rl) for each in iter_modules(package.__path__)),
    "plait.training.generate",
    "plait.training.monitor.tensorboard_logger",
    "tests.support.batches",
    "tests.support.generation",
    "tests.support.gpu",
    "tests.support.parity",
)

for name in MODULES:
    import_module(name)
if find_spec("bitsandbytes") and not torch.cuda.device_count():  # it would start CUDA's driver
    import_module("peft.tuners.lora.bnb")  # peft does so for any adapter, which takes a rank two seconds
    import_module("plait.engine.optim.adamw8bit")
if emulator.is_on():
    import_module("plait.kernels.softmax_kernel")
    import_module("plait.kernels.grouped_mm_kernel")
    import_module("torch._dynamo.backends.debugging")
    import_module("torch._inductor.pattern_matcher")
for family in FAMILIES:
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[family]]
gc.freeze()
gc.enable()

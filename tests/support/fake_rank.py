"""One rank of a job that doesn't exist, on a model too large to: collectives do nothing, and tensors are fake."""

from contextlib import ExitStack
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

from plait.distributed import job
from plait.distributed.sync import _Received
from plait.engine.config import EngineConfig
from plait.engine.engine import build_engine
from plait.kernels import lm_head
from tests.support.live_bytes import LiveBytes

_LARGE = 2**26
"""Bytes. Adding up all storages after every small operation would take minutes."""


class FakeTensors(LiveBytes):
    """New tensors of floats are fake, and read as 1. Token ids stay real, since packing reads them."""

    def __init__(self):
        super().__init__()
        self.peak, self._fake = 0, FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, first = kwargs or {}, next(iter(args), None)
        if DTensor in types:
            return NotImplemented
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor is working out a shape
            return function(*args, **kwargs)
        if torch.Tag.data_dependent_output in function.tags and isinstance(first, FakeTensor):
            return 1.0 if function is torch.ops.aten._local_scalar_dense.default and first.is_floating_point() else True
        result = None
        if kwargs.get("device") == torch.device("cpu"):
            with self._fake:
                result = function(*args, **kwargs)
        if result is None or not result.is_floating_point():
            result = function(*args, **kwargs)
        storages = [each.untyped_storage() for each in tree_leaves(result) if isinstance(each, FakeTensor)]
        self.storages.update(storages)
        if not function.is_view and any(storage.nbytes() >= _LARGE for storage in storages):
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


def step_of_one_rank(folder, layout, rows, length):
    """Step in a process of its own. Returns the step's tokens, the parameters that it updated, and its peak bytes."""
    job.leave()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=layout.ranks)
    fake = FakeTensors()

    def all_say_the_same(call, error, message, group):
        return [_Received(call, None, message)] * layout.ranks

    with ExitStack() as stack:
        stack.enter_context(patch("plait.distributed.sync._exchange", all_say_the_same))
        stack.enter_context(patch("plait.engine.build.load_weights"))
        # As on a GPU: FSDP's own collectives, and large chunks of logits.
        stack.enter_context(patch("plait.cpu.gloo.install_fsdp_collectives"))
        stack.enter_context(patch.dict(lm_head._CHUNK_LOGITS, cpu=lm_head._CHUNK_LOGITS["cuda"]))
        config = EngineConfig(
            model=folder, layout=layout, optimizer=torch.optim.AdamW, precision="bf16", pretrained=False, device="cpu"
        )
        resolved = config.resolve()  # the probe needs real numbers
        stack.enter_context(fake)
        engine = build_engine(config, resolved)
        result = engine.step({"input_ids": torch.ones(rows, length, dtype=torch.long)})
        updated = sum(state["exp_avg"].numel() for state in engine.optimizer.state.values())
    return result.tokens, updated, fake.peak

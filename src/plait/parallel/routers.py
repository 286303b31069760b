"""Reading what the routers of a mixture do in a forward pass: their logits, and the tokens that each expert gets.

Inside a block, which may be compiled and recomputed, a router only leaves its tensors in a `RouterRecord`. A hook takes
them from there when the block returns.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from plait.data.packing import MicroBatch
from plait.distributed.comm import Group
from plait.kernels.override import Forward, SubstituteFunctions, wrap_forward
from plait.kernels.routing import replayed_max, replayed_topk
from plait.kernels.uploads import upload
from plait.models.moe import MoELayer


class RouterRecord:
    """What a router has given in its latest call."""

    def __init__(self) -> None:
        self.logits: torch.Tensor | None = None
        self.experts: torch.Tensor | None = None
        """The indices of each token's experts, `[..., k]`."""

    def clear(self) -> None:
        self.logits = self.experts = None

    def topk(self, *args: Any, **kwargs: Any) -> Any:
        chosen = replayed_topk(*args, **kwargs)
        self.experts = chosen[1]  # a router that first chooses groups of experts chooses the experts last
        return chosen

    def keep_logits(self, index: int, _: nn.Module, args: Any, output: Any) -> None:
        self.logits = output[index] if isinstance(output, tuple) else output

    def watch(self, forward: Forward) -> Forward:
        topk, top = self.topk, replayed_max
        substitutes: Any = {torch.topk: topk, torch.Tensor.topk: topk, torch.max: top, torch.Tensor.max: top}

        def watched(*args: Any, **kwargs: Any) -> Any:
            self.experts = None
            with SubstituteFunctions(substitutes):
                output = forward(*args, **kwargs)
            if self.experts is None and isinstance(output, tuple):  # it samples, or looks its tokens up in a table
                for each in output:
                    if isinstance(each, torch.Tensor) and each.dtype == torch.long:
                        self.experts = each
            return output

        return watched


def records_in(module: nn.Module) -> list[RouterRecord]:
    return [vars(inner)["router_record"] for inner in module.modules() if "router_record" in vars(inner)]


def _record_of(router: nn.Module) -> RouterRecord:
    record: RouterRecord = vars(router).setdefault("router_record", RouterRecord())
    return record


class Routers:
    """Watches the routers of one rank's model.

    Args:
        layers: by the module that chooses the experts.
        with_logits: the routers that the balancing loss reads, each with the index of the logits in its output.
    """

    def __init__(
        self,
        layers: Mapping[nn.Module, MoELayer],
        with_logits: Mapping[nn.Module, int],
        blocks: Sequence[nn.Module],
        tp_group: Group,
    ) -> None:
        self.layers, self._tp_group = list(layers.values()), tp_group
        self._positions = {router: index for index, router in enumerate(layers)}
        for router in self._positions:
            wrap_forward(router, _record_of(router).watch)
        for router, index in with_logits.items():
            router.register_forward_hook(partial(_record_of(router).keep_logits, index))
        block_of = {module: block for block in blocks for module in block.modules()}
        self._by_block: dict[nn.Module, list[nn.Module]] = {}
        for router in dict.fromkeys([*self._positions, *with_logits]):
            self._by_block.setdefault(block_of.get(router, router), []).append(router)

    def new_counts(self, device: torch.device) -> torch.Tensor:
        """Return a row of zeros for each layer. After its experts, a row has a place for choices that are no expert."""
        width = max((layer.num_experts for layer in self.layers), default=0) + 1
        return torch.zeros((len(self.layers), width), dtype=torch.long, device=device)

    @contextmanager
    def reading(
        self, micro: MicroBatch, counts: torch.Tensor | None, on_logits: Callable[[nn.Module, torch.Tensor], None]
    ) -> Iterator[None]:
        """Surround a forward pass. It adds to `counts`, whose sum over all ranks has each real token once."""
        weights = cache(partial(self._weights, micro))

        def read(block: nn.Module, args: Any, output: Any) -> None:
            for router in self._by_block[block]:
                record = _record_of(router)
                logits, experts = record.logits, record.experts
                record.clear()
                if logits is not None:
                    on_logits(router, logits)
                if counts is not None and experts is not None and (own := weights(experts.shape)) is not None:
                    index = self._positions[router]
                    counts[index].scatter_add_(0, experts.clamp(max=self.layers[index].num_experts).flatten(), own)

        with ExitStack() as stack:
            for block in self._by_block:
                stack.enter_context(block.register_forward_hook(read))
            yield

    def _weights(self, micro: MicroBatch, shape: torch.Size) -> torch.Tensor | None:
        """Return for how many rows this rank counts each of a router's choices, or `None` if it counts none."""
        (batch, length), tokens = micro.inputs["input_ids"].shape, shape[:-1].numel()
        rank, ranks = self._tp_group.rank, self._tp_group.size
        uses = np.bincount(micro.tokens.on_host, minlength=batch * length).reshape(batch, length)
        if tokens != uses.size:  # under sequence parallel, it may see only this rank's shard
            uses = np.pad(uses, ((0, 0), (0, -length % ranks))).reshape(batch, ranks, -1)[:, rank]
        elif rank:
            return None
        if tokens != uses.size or not uses.any():
            return None
        return upload(uses.repeat(shape[-1]), micro.targets.device)

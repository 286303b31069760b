"""What a vision tower and its projector cost for each image token, counted in a dry pass of the model's own code."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from math import isqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from plait import compat, seeds
from plait.errors import first_line
from plait.models.structure import find_tower_blocks, get_hidden_size, map_tensors, meta_copy, named_tensors
from plait.models.tiny import silence_transformers
from plait.models.tiny.images import example_row
from plait.models.vision import Chunks, Vision, by_token, map_features, set_attention
from plait.parallel.images import TOKENS_PER_CALL
from plait.resolve.memory.dry_pass import DryPass, Work, stand_in
from plait.resolve.memory.workload import Workload

log = logging.getLogger("plait")

_MADE_UP_TOKENS = 256
"""An image has this many if nothing is known of the rows, unless the tower's resolution is fixed."""


class TowerStats(NamedTuple):
    """But for the last four fields, all are for one image token, which several patches may have become."""

    work: Work
    recomputed: Work = Work()
    """The part of the work that lies in blocks which train, and so may be recomputed."""
    loaded_bytes: float = 0
    """The processor's output, on the host."""
    pixel_bytes: float = 0
    """The same on the device."""
    call_bytes: float = 0
    """The most that a call holds beyond what it saves, its pixels included."""
    returned_bytes: float = 0
    """What a call returns, which may have the tower's own hidden states."""
    feature_bytes: float = 0
    deep_bytes: float = 0
    """The part of the features that the decoder's layers read, and later stages are sent."""
    saved_bytes: float = 0
    """What is saved for backward if all blocks are recomputed."""
    block_bytes: float = 0
    """What the blocks save beyond that if none is."""
    backward_bytes: float = 0
    """The most that one block holds in backward."""
    shared_tokens: int = 0
    """Rows share a call up to this many image tokens."""
    blocks: int = 0
    """Those that train."""
    modules: int = 0
    failure: str = ""
    """Why the tower didn't run, in which case each of its weights counts once, and no activation."""

    @property
    def forward_share(self) -> float:
        """The fraction of the multiply-adds that are the forward pass's."""
        forward = self.work.products + self.work.attention
        return forward / max(1, forward + self.work.backward_products + self.work.backward_attention)

    def saved(self, recompute: float) -> float:
        return self.saved_bytes + (1 - recompute) * self.block_bytes


def count_tower(
    model: Any, vision: Vision, dtype: torch.dtype, workload: Workload, adapted: Collection[str]
) -> TowerStats:
    """`adapted` names the weights that have adapters."""
    try:
        with silence_transformers(), seeds.keyed("tower"), torch.set_grad_enabled(workload.trains):
            return _TowerPass(model, vision, dtype, adapted).count(workload)
    except Exception as error:  # a tower may ask for its activations' values, and an estimate mustn't stop a run
        log.debug("The tower's dry pass has failed.", exc_info=True)
        weights = [own for name, own in model.named_parameters() if vision.contains(name)]
        trained = sum(own.numel() for own in weights if own.requires_grad and workload.trains)
        return TowerStats(
            Work(products=sum(own.numel() for own in weights), backward_products=2 * trained),
            feature_bytes=get_hidden_size(model) * dtype.itemsize,
            failure=f"{type(error).__name__}: {first_line(error).rstrip('.')}",
        )


class _Block(NamedTuple):
    work: Work
    saved: int
    peak: int
    largest: int
    output: Any
    """Its tensors have no storage."""


class _TowerPass:
    """Each kind of block runs once. A stand-in then takes its place, which saves only its inputs, as if recomputed."""

    def __init__(self, model: Any, vision: Vision, dtype: torch.dtype, adapted: Collection[str]) -> None:
        self._model, self._vision, self._dtype = meta_copy(model).eval(), vision, dtype
        map_tensors(self._model, lambda own: own.to(dtype) if own.is_floating_point() else own)
        set_attention(self._model, "eager")
        named = self._model.named_parameters()
        stand_ins = [own.requires_grad_() for name, own in named if name in adapted and not own.requires_grad]
        self._mode = DryPass((tensor for _, tensor in named_tensors(self._model)), stand_ins)
        self._kinds: dict[tuple[Any, ...], _Block] = {}
        self._ran: list[_Block] = []
        for block in map(self._model.get_submodule, find_tower_blocks(model)):
            vars(block)["forward"] = partial(self._run_block, block, block.forward)

    def count(self, workload: Workload) -> TowerStats:
        """Run the largest call: that of the largest row, or of as many such rows as share one."""
        mode, rows = self._mode, workload.rows
        most = (rows and rows.images.most) or _MADE_UP_TOKENS
        images = workload.images or self._made_up_image(isqrt(most))
        shared = TOKENS_PER_CALL if self._vision.joins_rows and not (rows and rows.together > 1) else 0
        copies = max(1, min(rows.count, shared // most)) if rows else 1
        self._ran.clear()
        self._kinds.clear()
        mode.work, mode.peak, before = Work(), 0, mode.live
        encoder, levels = self._model.get_submodule(self._vision.encoder), list[Tensor]()
        inputs = {key: torch.cat([self._cast(own)] * copies) for key, own in images.items()}
        pixels = sum(mode.track(own).nbytes for own in inputs.values())
        with mode, saved_tensors_hooks(lambda tensor: mode.track(tensor).detach(), lambda tensor: tensor):
            output = encoder.get_image_features(**inputs, return_dict=True)
        del inputs
        with_output = mode.live - before

        def keep_graph(chunks: Sequence[Chunks]) -> Chunks:
            levels.append(by_token(chunks[0]))
            return chunks[0]

        map_features(keep_graph, [output])
        tokens, sizes, graphs = len(levels[0]), [own.nbytes for own in levels], [own.grad_fn for own in levels]
        del output, levels[:]
        saved, trained = mode.live - before, [block for block in self._ran if block.work.backward_products]
        del graphs
        return TowerStats(
            work=Work().plus(mode.work, 1 / tokens),
            recomputed=Work(
                *(sum(parts) / tokens for parts in zip(Work(), *(own.work for own in trained), strict=True))
            ),
            loaded_bytes=copies * sum(own.nbytes for own in images.values()) / tokens,
            pixel_bytes=pixels / tokens,
            call_bytes=(mode.peak - before - saved) / tokens,
            returned_bytes=(with_output - saved) / tokens,
            feature_bytes=sum(sizes) / tokens,
            deep_bytes=sum(sizes[1:]) / tokens,
            saved_bytes=saved / tokens,
            block_bytes=sum(block.saved for block in trained) / tokens,
            backward_bytes=max((block.saved + block.largest for block in trained), default=0) / tokens,
            shared_tokens=shared,
            blocks=len(trained),
            modules=sum(self._vision.contains(name) for name, _ in self._model.named_modules()),
        )

    def _cast(self, values: Tensor) -> Tensor:
        return values.to(self._dtype) if values.is_floating_point() else values

    def _made_up_image(self, side: int) -> Mapping[str, Tensor]:
        with self._mode, torch.no_grad():
            return example_row(self._model, self._vision, [(side, side)]).images

    def _run_block(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        mode, inputs = self._mode, compat.tensors_in((args, kwargs))
        # Blocks may differ only in an argument, such as the bounds of their attention's windows.
        tensors = ((own.shape, own.requires_grad, own.is_meta or id(own)) for own in (*inputs, *block.parameters()))
        if (kind := (type(block), torch.is_grad_enabled(), *tensors)) not in self._kinds:
            self._kinds[kind] = self._measure(partial(forward, *args, **kwargs))
        self._ran.append(own := self._kinds[kind])
        mode.work, mode.peak = mode.work.plus(own.work), max(mode.peak, mode.live + own.peak)
        return compat.with_copies(own.output, lambda _: True, partial(stand_in, saved=inputs))

    def _measure(self, forward: Callable[[], Any]) -> _Block:
        mode = self._mode
        work, live, peak = mode.work, mode.live, mode.peak
        mode.work, mode.peak, mode.largest = Work(), live, 0
        output = forward()
        saved = mode.live - live - sum(own.nbytes for own in compat.tensors_in(output))
        counted = mode.work, max(0, saved), mode.peak - live, mode.largest
        mode.work, mode.peak = work, peak
        return _Block(*counted, compat.with_copies(output, lambda _: True, _without_storage))


def _without_storage(tensor: Tensor) -> Tensor:
    blank = torch.empty((), dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)
    return blank.expand(tensor.shape)

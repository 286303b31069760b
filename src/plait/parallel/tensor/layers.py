"""Hooks and wrappers that make an unmodified module work on this rank's shards. These are what runs in a step.

Wherever one rank needs a further operation, all ranks get it. Their autograd graphs then match, and so does the order
in which backward and activation checkpointing reach collectives.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from plait import compat, seeds
from plait.distributed.comm import Group, uncompiled, with_adjoint
from plait.kernels.fp64 import at_least_fp32
from plait.kernels.lm_head import VocabShard
from plait.kernels.override import Forward, intercept, wrap_forward
from plait.kernels.quantized import ABSMAX
from plait.parallel.linear import LinearForward, WgradPlaceholders, allow_overlap
from plait.parallel.tensor.sequence import SequenceParallel
from plait.plan.edits import Partition, Split

TensorFn = Callable[[torch.Tensor], torch.Tensor]


def forward_arguments(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def hook_input(
    module: nn.Module, fn: TensorFn, others: TensorFn | None = None, name: str | None = None, prepend: bool = False
) -> None:
    """Apply `fn` to the module's argument `name`, by default its first, and `others` to each further tensor."""
    names = forward_arguments(module)
    position = names.index(name) if name else 0

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if position < len(args):
            keyword = None
        elif name or names[position] in kwargs:
            keyword = names[position]
        else:  # a wrapper that takes **kwargs has no name for its first argument
            keyword = next(iter(kwargs))
        return (
            tuple(_map_tensors(value, fn if index == position else others) for index, value in enumerate(args)),
            {key: _map_tensors(value, fn if key == keyword else others) for key, value in kwargs.items()},
        )

    module.register_forward_pre_hook(hook, with_kwargs=True, prepend=prepend)


def hook_output(module: nn.Module, fn: TensorFn, prepend: bool = False) -> None:
    """Apply `fn` to the module's output, or to the first of several."""

    def hook(_: nn.Module, args: Any, output: Any) -> Any:
        return fn(output) if isinstance(output, torch.Tensor) else type(output)([fn(output[0]), *output[1:]])

    module.register_forward_hook(hook, prepend=prepend)


def _map_tensors(value: Any, fn: TensorFn | None) -> Any:
    if fn is None:
        return value
    if type(value) in (tuple, list):
        return type(value)(_map_tensors(inner, fn) for inner in value)
    return fn(value) if isinstance(value, torch.Tensor) else value


def if_differentiable(fn: TensorFn) -> TensorFn:
    """Masks and position tables have no gradient to all-reduce."""
    return lambda tensor: fn(tensor) if tensor.requires_grad else tensor


def with_rng_fork(root: nn.Module, key: str, rank: int | None, fn: TensorFn | None = None) -> TensorFn:
    """Return `fn`, preceded in training by a switch to `rank`'s own random stream, or for `None` to a shared one."""

    @partial(uncompiled, like=lambda device: None, is_local=True)
    def fork(device: torch.device) -> None:
        if root.training:
            seeds.fork(key, rank, device)

    def fork_and_apply(tensor: torch.Tensor) -> torch.Tensor:
        fork(tensor.device)
        return fn(tensor) if fn else tensor

    return fork_and_apply


class RegionEntry:
    """Megatron's f before `module`, or the all-gather of `sequence` parallel, whose backward overlaps with wgrads.

    Megatron runs wgrad beside the collective inside one linear layer. A region may have several `columns`, whose dgrads
    all come before its one collective. So each hands the entry its wgrad's operands, as the gradients of two
    placeholders. Autograd thus carries all the state, also out of compiled code.
    """

    def __init__(
        self, module: nn.Module, columns: Iterable[nn.Module], group: Group, sequence: SequenceParallel | None
    ) -> None:
        self.gather: TensorFn = sequence.all_gather if sequence else lambda input: input
        self.start_reduce = sequence.start_reduce_scatter if sequence else group.start_all_reduce
        self._sequence, self._owners = sequence, [owner for layer in columns for owner in allow_overlap(layer)]
        self._apply = uncompiled(partial(_EnterRegion.apply, self), self._empty_results)
        module.register_forward_hook(self._leave)  # with `always_call`, each block would need a graph of its own

    def enter(self, input: torch.Tensor) -> torch.Tensor:
        self._leave()  # an exception may have skipped it
        is_reduced = torch.is_grad_enabled() and input.requires_grad
        weights = [owner.weight_to_overlap() if is_reduced else None for owner in self._owners]
        whole, *placeholders = self._apply(input, *weights)
        for index, (owner, _) in enumerate(self.with_weights(weights)):
            owner.set_placeholders(WgradPlaceholders(placeholders[2 * index], placeholders[2 * index + 1]))
        return whole

    def with_weights(self, weights: Iterable[Any]) -> list[tuple[LinearForward, Any]]:
        return [(owner, weight) for owner, weight in zip(self._owners, weights, strict=True) if weight is not None]

    def with_placeholders(self, whole: torch.Tensor, weights: Iterable[Any]) -> tuple[torch.Tensor, ...]:
        pairs = (owner.new_placeholders(weight, whole.shape[:-1]) for owner, weight in self.with_weights(weights))
        return whole, *(each for pair in pairs for each in pair)

    def _empty_results(self, input: torch.Tensor, *weights: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        whole = self._sequence.empty_whole(input) if self._sequence else input.new_empty(input.shape)
        return self.with_placeholders(whole, weights)

    def _leave(self, *call: Any) -> None:
        for owner in self._owners:
            owner.set_placeholders(None)


class _EnterRegion(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, entry: RegionEntry, input: torch.Tensor, *weights: torch.Tensor | None
    ) -> tuple[torch.Tensor, ...]:
        ctx.entry, ctx.places = entry, [None if weight is None else place for place, weight in enumerate(weights)]
        ctx.set_materialize_grads(False)
        whole = entry.gather(input)
        ctx.zeros = partial(torch.zeros, whole.shape, dtype=whole.dtype, device=whole.device)
        return entry.with_placeholders(whole.detach(), weights)  # autograd would forbid writing into a view

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor | None, *operands: Any) -> tuple[torch.Tensor | None, ...]:
        wgrads = [None] * len(ctx.places)
        layers = zip(ctx.entry.with_weights(ctx.places), operands[::2], operands[1::2], strict=True)
        wait = ctx.entry.start_reduce(ctx.zeros() if grad_output is None else grad_output)
        try:
            for (owner, place), layer_input, layer_grad in layers:
                if layer_input is not None:  # or else the layer has run its wgrad itself
                    wgrads[place] = owner.wgrad(layer_input, layer_grad)
        finally:  # after a failure too, no collective is left under way
            grad_input = wait()
        return None, grad_input, *wgrads


def make_vocab_parallel(embedding: nn.Embedding, vocabulary: VocabShard) -> None:
    """Make an embedding return zeros for other ranks' tokens, so that an all-reduce completes the look-up."""
    own, padding_idx = vocabulary.own, embedding.padding_idx
    embedding.num_embeddings = len(own)
    embedding.padding_idx = padding_idx - own.start if padding_idx is not None and padding_idx in own else None

    def wrapper(forward: Forward) -> Forward:
        def masked(tokens: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            local_ids, is_local = vocabulary.locate(tokens)
            return forward(local_ids, *args, **kwargs).where(is_local[..., None], 0)

        return masked

    wrap_forward(embedding, wrapper)


@contextmanager
def shadow_parameters(module: nn.Module, tensors: dict[str, torch.Tensor]) -> Iterator[None]:
    """Hide parameters behind ordinary attributes of their names, where tiles find them. This is for eager code."""
    vars(module).update(tensors)
    try:
        yield
    finally:
        for name in tensors:
            del vars(module)[name]


def scale_parameters(module: nn.Module, factors: dict[str, float]) -> None:
    """Make the module's forward see some of its parameters times a factor. A quantized one is scaled by its absmax."""

    def wrapper(forward: Forward) -> Forward:
        def scaled(*args: Any, **kwargs: Any) -> Any:
            own = {name + ABSMAX if hasattr(module, name + ABSMAX) else name: factors[name] for name in factors}
            tensors = {name: getattr(module, name) * factor for name, factor in own.items()}
            if torch.compiler.is_compiling():
                return compat.call_with_tensors(module, tensors, lambda: forward(*args, **kwargs))
            with shadow_parameters(module, tensors):
                return forward(*args, **kwargs)

        return scaled

    wrap_forward(module, wrapper)


def repeat_kv_heads(layer: nn.Module, partition: Partition, rank: int) -> None:
    """Repeat some heads of a column-parallel layer's output, so that each serves equally many local query heads."""
    repeats = [times for count in partition.counts for times in partition.repeats(rank, count)]

    def repeat(output: torch.Tensor) -> torch.Tensor:
        heads = output.split(partition.widths[0], dim=-1)
        return torch.cat([head for head, times in zip(heads, repeats, strict=True) for _ in range(times)], dim=-1)

    hook_output(layer, repeat)


def all_reduce_statistics(module: nn.Module, groups: int, partition: Partition, group: Group) -> None:
    """Make the means and deviations in a module's forward span the ranks that share one of its `groups` of features."""
    if groups >= group.size:  # each rank has whole groups
        return
    index, width = partition.queries_of(group.rank)[0] * groups // partition.queries, partition.size // groups
    held = [partition.spans(rank) for rank in range(group.size) if not partition.is_padding_rank(rank)]
    copies = held.count(partition.spans(group.rank))  # several ranks may hold one key head
    factor = 0.0 if partition.is_padding_rank(group.rank) else 1 / (width * copies)
    all_reduce = uncompiled(lambda terms: with_adjoint(terms, group.all_reduce, group.all_reduce))

    def mean(tensor: torch.Tensor, dim: int, keepdim: bool = False) -> torch.Tensor:
        term = tensor.sum(dim, keepdim, dtype=at_least_fp32(tensor.dtype)) * factor
        by_group = nn.functional.pad(term[..., None], (index, groups - 1 - index))
        return all_reduce(by_group)[..., index].to(tensor.dtype)

    def std(tensor: torch.Tensor, dim: int, unbiased: bool = True, keepdim: bool = False) -> torch.Tensor:
        wide = tensor.to(at_least_fp32(tensor.dtype))
        variance = mean((wide - mean(wide, dim, keepdim=True)).square(), dim, keepdim) * (width / (width - unbiased))
        # Like torch's own, it has a gradient of zero where all features are equal, as they may be in padding.
        is_spread = variance > 0
        return (variance.where(is_spread, 1).sqrt() * is_spread).to(tensor.dtype)

    intercept(module, {torch.mean: mean, torch.Tensor.mean: mean, torch.std: std, torch.Tensor.std: std})


def shard_argument(module: nn.Module, split: Split, group: Group) -> None:
    """Keep this rank's heads of an argument such as ALiBi's bias, which may repeat them for each sequence."""
    heads = sum(split.heads)
    spans = split.partition(heads, group.size).spans(group.rank)

    def select_heads(tensor: torch.Tensor) -> torch.Tensor:
        by_head = tensor.unflatten(split.dim, (-1, heads))
        return select_spans(by_head, split.dim + 1, spans).flatten(split.dim, split.dim + 1)

    hook_input(module, select_heads, name=split.tensor)


def select_spans(tensor: torch.Tensor, dim: int, spans: list[range]) -> torch.Tensor:
    """Return some ranges of one dimension, concatenated into new storage."""
    return torch.cat([tensor.narrow(dim, span.start, len(span)) for span in spans], dim)

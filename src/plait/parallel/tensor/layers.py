"""Changing what a module gets, gives or sees of its own parameters, while its forward stays its own."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import nn

from plait.distributed.comm import Group
from plait.kernels.lm_head import VocabShard
from plait.models import linear, roles
from plait.plan.edits import Partition, Split

TensorFn = Callable[[torch.Tensor], torch.Tensor]


def forward_arguments(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def hook_input(module: nn.Module, change: TensorFn, others: TensorFn | None = None, name: str | None = None) -> None:
    """`change` gets the argument `name`, by default the first, and `others` each further tensor."""
    names = forward_arguments(module)
    place = names.index(name) if name else 0

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # A wrapper that takes **kwargs has no name for its first argument.
        key = None if place < len(args) else names[place] if name or names[place] in kwargs else next(iter(kwargs))

        def changed(value: Any, is_main: bool) -> Any:
            chosen = change if is_main else others
            return _each_tensor(value, chosen) if chosen else value

        return (
            tuple(changed(value, number == place) for number, value in enumerate(args)),
            {own: changed(value, own == key) for own, value in kwargs.items()},
        )

    module.register_forward_pre_hook(hook, with_kwargs=True)


def hook_output(module: nn.Module, change: TensorFn) -> None:
    """`change` gets the output, or the first of several."""

    def hook(_: nn.Module, args: Any, output: Any) -> Any:
        return change(output) if isinstance(output, torch.Tensor) else type(output)([change(output[0]), *output[1:]])

    module.register_forward_hook(hook)


def scale_parameters(module: nn.Module, factors: dict[str, float]) -> None:
    """Make the module's forward see some of its parameters times a factor."""
    forward = module.forward

    def weighed(*args: Any, **kwargs: Any) -> Any:
        # An ordinary attribute hides a parameter of its name.
        vars(module).update({name: getattr(module, name) * factor for name, factor in factors.items()})
        try:
            return forward(*args, **kwargs)
        finally:
            for name in factors:
                del vars(module)[name]

    module.forward = weighed


def _each_tensor(value: Any, change: TensorFn) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_each_tensor(inner, change) for inner in value)
    return change(value) if isinstance(value, torch.Tensor) else value


# Making modules work on this rank's shards of their tensors.
#
# Wherever one rank needs a further operation, all ranks get it. Their graphs then match, and so do the moments at
# which backward and recompute come to a collective.


@dataclass(frozen=True)
class ShardSpec:
    """A split of a tensor of known shape."""

    split: Split
    partition: Partition

    @property
    def dim(self) -> int:
        return self.split.dim


def take(whole: torch.Tensor, dim: int, spans: list[range]) -> torch.Tensor:
    return torch.cat([whole.narrow(dim, span.start, len(span)) for span in spans], dim)


def cut_argument(module: nn.Module, split: Split, group: Group) -> None:
    """For a per-head table that the model passes in. Some repeat it for each lane along the same dimension."""
    heads = sum(split.heads)
    spans = split.partition(heads, group.size).spans(group.rank)

    def own_heads(table: torch.Tensor) -> torch.Tensor:
        return take(table.unflatten(split.dim, (-1, heads)), split.dim + 1, spans).flatten(split.dim, split.dim + 1)

    hook_input(module, own_heads, name=split.tensor)


def splits_outputs(module: nn.Module, cuts: dict[str, ShardSpec]) -> bool:
    return linear.is_linear(module) and "weight" in cuts and cuts["weight"].dim == linear.output_dim(module)


def adapt(module: nn.Module, cuts: dict[str, ShardSpec], group: Group) -> list[str]:
    """Make a module work on the shards that it holds. Returns its whole parameters that count on one rank only."""
    if linear.is_linear(module):
        linear.update_features(module)
    if splits_outputs(module, cuts):
        if cuts["weight"].partition.is_uneven:
            repeat_key_heads(module, cuts["weight"].partition, group.rank)
        return []
    if isinstance(module, nn.Embedding) and "weight" in cuts and cuts["weight"].dim == 0:
        _look_up_own_tokens(module, vocab_shard(cuts["weight"], group))
    # The output is one term of a sum, to which a bias must be added once, and a spare rank adds nothing.
    biases = [name for name, _ in module.named_parameters(recurse=False) if name.endswith("bias") and name not in cuts]
    factors = dict.fromkeys(biases, float(group.rank == 0))
    factors |= {
        name: float(not cut.partition.is_padding_rank(group.rank))
        for name, cut in cuts.items()
        if cut.partition.has_padding_ranks
    }
    if factors:
        scale_parameters(module, factors)
    return biases


def restate_counts(module: nn.Module, cuts: list[ShardSpec], rank: int) -> None:
    """Tell a module how many heads or how much width the layers inside it now have."""
    if deals := [cut.partition for cut in cuts if cut.split.heads]:
        deal = min(deals, key=lambda deal: min(deal.counts))
        key_heads = min(deal.counts)
        queries = Fraction(len(deal.queries_of(rank)), deal.queries)
        roles.scale_head_counts(module, queries, Fraction(sum(deal.repeats(rank, key_heads)), key_heads))
    else:
        roles.scale_intermediate_size(
            module, Fraction(len(cuts[0].partition.queries_of(rank)), cuts[0].partition.queries)
        )


def vocab_shard(cut: ShardSpec, group: Group) -> VocabShard:
    return VocabShard(sum(cut.partition.counts) * cut.partition.unit, cut.partition.spans(group.rank)[0], group)


def repeat_key_heads(layer: nn.Module, deal: Partition, rank: int) -> None:
    repeats = [times for count in deal.counts for times in deal.repeats(rank, count)]

    def repeated(output: torch.Tensor) -> torch.Tensor:
        heads = output.split(deal.unit, dim=-1)
        return torch.cat([head for head, times in zip(heads, repeats, strict=True) for _ in range(times)], dim=-1)

    hook_output(layer, repeated)


def _look_up_own_tokens(table: nn.Embedding, vocabulary: VocabShard) -> None:
    forward, own, padding = table.forward, vocabulary.own, table.padding_idx
    table.num_embeddings = len(own)
    table.padding_idx = padding - own.start if padding is not None and padding in own else None

    def look_up(tokens: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        places, is_here = vocabulary.locate(tokens)
        return forward(places, *args, **kwargs).where(is_here[..., None], 0)

    vars(table)["forward"] = look_up

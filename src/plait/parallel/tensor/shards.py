"""Cutting tensors into this rank's shards, and making the modules that hold them work on those.

Wherever one rank needs a further operation, all ranks get it. Their graphs then match, and so do the moments at
which backward and recompute come to a collective.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import torch
from torch import nn

from plait.distributed.group import Group
from plait.kernels.vocabulary import Vocabulary
from plait.models import linear, sizes
from plait.models.tree import like, put, tensor_at
from plait.parallel.tensor.hooks import on_input, on_output, weigh
from plait.plan.box import Box
from plait.plan.split import Deal, Split
from plait.plan.table import Entry, Holding


@dataclass(frozen=True)
class Cut:
    """A split of a tensor of known shape."""

    split: Split
    deal: Deal

    @property
    def dim(self) -> int:
        return self.split.dim

    def take(self, whole: torch.Tensor, rank: int) -> torch.Tensor:
        """In contiguous storage of its own."""
        return torch.cat([whole.narrow(self.dim, span.start, len(span)) for span in self.deal.spans(rank)], self.dim)

    def entered(self, entry: Entry, tensor_rank_of: Callable[[int], int]) -> Entry:
        holdings, whole = [], Box.whole(entry.shape)
        for held in entry.holdings:
            offset = 0
            for span in self.deal.spans(tensor_rank_of(held.rank)):
                box = whole.along(self.dim, span.start, span.stop)
                holdings.append(Holding(held.rank, box, box.shifted(self.dim, offset - span.start)))
                offset += len(span)
        return replace(entry, holdings=tuple(holdings), is_summed=True)


def cut_tensor(tree: nn.Module, paths: list[str], cut: Cut, rank: int) -> None:
    whole = tensor_at(tree, paths[0])
    shard = like(whole, cut.take(whole.detach(), rank))
    for path in paths:
        put(tree, path, shard)


def cut_argument(module: nn.Module, split: Split, group: Group) -> None:
    """For a per-head table that the model passes in. Some repeat it for each lane along the same dimension."""
    heads = sum(split.heads)
    cut = Cut(replace(split, dim=split.dim + 1), split.deal(heads, group.size))

    def own_heads(table: torch.Tensor) -> torch.Tensor:
        return cut.take(table.unflatten(split.dim, (-1, heads)), group.rank).flatten(split.dim, cut.dim)

    on_input(module, own_heads, name=split.tensor)


def splits_outputs(module: nn.Module, cuts: dict[str, Cut]) -> bool:
    return linear.is_linear(module) and "weight" in cuts and cuts["weight"].dim == linear.output_dim(module)


def adapt(module: nn.Module, cuts: dict[str, Cut], group: Group) -> list[str]:
    """Make a module work on the shards that it holds. Returns its whole parameters that count on one rank only."""
    if linear.is_linear(module):
        linear.restate_sizes(module)
    if splits_outputs(module, cuts):
        if cuts["weight"].deal.is_uneven:
            _repeat_key_heads(module, cuts["weight"].deal, group.rank)
        return []
    if isinstance(module, nn.Embedding) and "weight" in cuts and cuts["weight"].dim == 0:
        _look_up_own_tokens(module, vocabulary_of(cuts["weight"], group))
    # The output is one term of a sum, to which a bias must be added once, and a spare rank adds nothing.
    biases = [name for name, _ in module.named_parameters(recurse=False) if name.endswith("bias") and name not in cuts]
    factors = dict.fromkeys(biases, float(group.rank == 0))
    factors |= {name: float(not cut.deal.is_spare(group.rank)) for name, cut in cuts.items() if cut.deal.has_spares}
    if factors:
        weigh(module, factors)
    return biases


def restate_counts(module: nn.Module, cuts: list[Cut], rank: int) -> None:
    """Tell a module how many heads or how much width the layers inside it now have."""
    if deals := [cut.deal for cut in cuts if cut.split.heads]:
        deal = min(deals, key=lambda deal: min(deal.counts))
        key_heads = min(deal.counts)
        queries = Fraction(len(deal.queries_of(rank)), deal.queries)
        sizes.keep_heads(module, queries, Fraction(sum(deal.repeats(rank, key_heads)), key_heads))
    else:
        sizes.keep_width(module, Fraction(len(cuts[0].deal.queries_of(rank)), cuts[0].deal.queries))


def vocabulary_of(cut: Cut, group: Group) -> Vocabulary:
    return Vocabulary(sum(cut.deal.counts) * cut.deal.unit, cut.deal.spans(group.rank)[0], group)


def _repeat_key_heads(layer: nn.Module, deal: Deal, rank: int) -> None:
    repeats = [times for count in deal.counts for times in deal.repeats(rank, count)]

    def repeated(output: torch.Tensor) -> torch.Tensor:
        heads = output.split(deal.unit, dim=-1)
        return torch.cat([head for head, times in zip(heads, repeats, strict=True) for _ in range(times)], dim=-1)

    on_output(layer, repeated)


def _look_up_own_tokens(table: nn.Embedding, vocabulary: Vocabulary) -> None:
    forward, own, padding = table.forward, vocabulary.own, table.padding_idx
    table.num_embeddings = len(own)
    table.padding_idx = padding - own.start if padding is not None and padding in own else None

    def look_up(tokens: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        places, is_here = vocabulary.locate(tokens)
        return forward(places, *args, **kwargs).where(is_here[..., None], 0)

    vars(table)["forward"] = look_up

"""Carrying out a plan's splits and syncs on one rank's model, and entering them in the table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn

from plait import seeds
from plait.distributed.differentiable import sum_backward, sum_forward
from plait.distributed.group import Group
from plait.kernels.vocabulary import Vocabulary
from plait.models import linear
from plait.models.tree import tensor_at, tensors_with_names
from plait.names import enclosing, leaf, parent
from plait.parallel.tensor import shards
from plait.parallel.tensor.hooks import Change, on_input, on_output
from plait.parallel.tensor.resolve import resolve_splits
from plait.parallel.tensor.sequence import Stretches
from plait.parallel.tensor.shards import Cut
from plait.plan.edits import ENTER, LEAVE, Edits, Sync
from plait.plan.plan import of_kind
from plait.plan.table import Table, by_any_name


@dataclass(frozen=True)
class Shares:
    """What the code around a split model must know of it."""

    vocabulary: Vocabulary | None = None
    """This rank's tokens, if the head is split."""
    stretches: Stretches | None = None
    terms: dict[nn.Module, int] = field(default_factory=dict)
    """The modules whose gradients the ranks add up, each with the number of terms."""


@dataclass(frozen=True)
class TensorParallel:
    tree: nn.Module
    """What the table's paths start from."""
    modules: Mapping[str, nn.Module]
    """By stock name."""
    table: Table
    group: Group
    tensor_rank_of: Callable[[int], int]

    def apply(self, edits: Edits, sequence_blocks: list[str], head: str | None) -> Shares:
        """`sequence_blocks` are split along the sequence."""
        cuts, of_arguments = resolve_splits(edits, self.tree, self.modules, self.table, self.group.size)
        if self.group.size == 1:
            return Shares()
        for name, split in of_arguments:
            shards.cut_argument(self.modules[name], split, self.group)
        stretches = Stretches(self.group)
        self._scatter(sequence_blocks, stretches)
        self._split(cuts)
        self._sync(of_kind(edits, Sync), sequence_blocks, stretches)
        self._gather(sequence_blocks, stretches)
        vocabulary = shards.vocabulary_of(cuts[f"{head}.weight"], self.group) if f"{head}.weight" in cuts else None
        summed = [self.modules[name] for name, edit in edits if edit == ENTER and (name, LEAVE) in edits]
        return Shares(vocabulary, stretches, {inner: self.group.size for outer in summed for inner in outer.modules()})

    def _split(self, cuts: dict[str, Cut]) -> None:
        entries, paths = by_any_name(self.table), tensors_with_names(self.tree)
        holders: dict[str, dict[str, Cut]] = {}
        owners: dict[nn.Module, list[Cut]] = {}
        for stock_name, (name, cut) in {entries[name].name: (name, cut) for name, cut in cuts.items()}.items():
            own_paths = paths[tensor_at(self.tree, entries[name].path)]
            for path in own_paths:
                holders.setdefault(parent(path), {})[leaf(path)] = cut
            for owner in self._around(name, entries[name].path):
                owners.setdefault(owner, []).append(cut)
            shards.cut_tensor(self.tree, own_paths, cut, self.group.rank)
            self.table[stock_name] = cut.entered(entries[name], self.tensor_rank_of)
        for owner, own_cuts in owners.items():
            shards.restate_counts(owner, own_cuts, self.group.rank)
        for path, held in holders.items():
            module = self.tree.get_submodule(path)
            self._sum_gradients([getattr(module, bias) for bias in shards.adapt(module, held, self.group)])
            # Dropout differs between ranks from where they have heads or columns of their own, to where those end.
            if shards.splits_outputs(module, held):
                on_output(module, self._forking(path, is_own=True))
            elif linear.is_linear(module):
                on_input(module, self._forking(path, is_own=False))
            elif not isinstance(module, nn.Embedding) and not any(cut.split.heads for cut in held.values()):
                on_input(module, self._forking(path, is_own=True))
                on_output(module, self._forking(path, is_own=False))

    def _around(self, name: str, path: str) -> list[nn.Module]:
        """The modules that may count a tensor's heads: its holder, its parent, and any wrappers of theirs."""
        outermost = self.modules.get(parent(parent(name)))
        around: list[nn.Module] = []
        while (path := parent(path)) and outermost not in around:
            around.append(self.tree.get_submodule(path))
        return around if outermost in around else around[:2]

    def _sync(self, syncs: list[tuple[str, Sync]], sequence_blocks: list[str], stretches: Stretches) -> None:
        entries = by_any_name(self.table)
        for name, sync in syncs:
            module = self.modules[name]
            if sync.is_of_parameter:
                self._sum_gradients([tensor_at(self.tree, entries[f"{name}.{sync.what}"].path)])
                continue
            is_stretched = enclosing(name, sequence_blocks) is not None
            is_forward = sync.direction == "forward"
            whole = partial(sum_forward if is_forward else sum_backward, group=self.group)
            move: Change = (stretches.leave if is_forward else stretches.enter) if is_stretched else whole
            if is_forward or is_stretched:
                move = self._forking(f"{name}.{sync}", is_own=is_stretched and is_forward, move=move)
            if sync.what == "output":
                on_output(module, move)
            else:
                on_input(module, move, others=None if is_forward else partial(_if_differentiable, whole))
            if sync == ENTER and (name, LEAVE) in syncs:
                self._sum_gradients(list(module.parameters()))

    def _scatter(self, blocks: list[str], stretches: Stretches) -> None:
        firsts = {parent(name): name for name in reversed(blocks)}.values()
        for name in blocks:  # any of them may begin a stage
            move = stretches.scatter if name in firsts else None
            on_input(self.modules[name], self._forking(name, is_own=True, move=move))

    def _gather(self, blocks: list[str], stretches: Stretches) -> None:
        for last in {parent(name): name for name in blocks}.values():
            on_output(self.modules[last], self._forking(last, is_own=False, move=stretches.gather))
        self._sum_gradients([parameter for name in blocks for parameter in self.modules[name].parameters()])

    def _sum_gradients(self, parameters: list[torch.Tensor]) -> None:
        chosen = set(parameters)
        for entry in list(self.table.values()) if chosen else ():
            if not entry.is_summed and tensor_at(self.tree, entry.path) in chosen:
                self.table[entry.name] = replace(entry, is_summed=True)

    def _forking(self, name: str, is_own: bool, move: Change | None = None) -> Change:
        """`move`, after which random numbers are this rank's own, or else common to the group."""
        tree, rank = self.tree, self.group.rank if is_own else None

        def forking(tensor: torch.Tensor) -> torch.Tensor:
            if tree.training:
                seeds.fork(name, rank, tensor.device)
            return move(tensor) if move else tensor

        return forking


def _if_differentiable(move: Change, tensor: torch.Tensor) -> torch.Tensor:
    return move(tensor) if tensor.requires_grad else tensor

"""Carrying out a plan's splits and syncs on one rank's model, and entering them in the table."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from plait import seeds
from plait.distributed.comm import Group, copy_to_tp_region, reduce_from_tp_region
from plait.errors import Refusal
from plait.models import linear
from plait.models.lora_layers import (
    LoraAdapter,
    TrainableTokens,
    get_lora_adapter,
    get_trainable_tokens,
    lora_weight_along,
)
from plait.models.structure import get_tensor
from plait.names import enclosing, leaf, parent
from plait.parallel.output import TPState
from plait.parallel.sharding import by_any_name
from plait.parallel.tensor import layers
from plait.parallel.tensor.layers import ShardSpec, TensorFn, hook_input, hook_output
from plait.parallel.tensor.sequence import SequenceParallel
from plait.parallel.tensor.sharder import Sharder, resolve_splits
from plait.plan.edits import COPY_TO_TP, REDUCE_FROM_TP, SYNC_STATISTICS, Edits, Sync
from plait.plan.plan import of_kind


@dataclass(frozen=True)
class TensorParallel:
    cutter: Sharder
    group: Group

    def apply(self, edits: Edits, sequence_blocks: list[str], head: str | None) -> TPState:
        """`sequence_blocks` are split along the sequence."""
        cuts, of_arguments = resolve_splits(
            edits, self.cutter.tree, self.cutter.modules, self.cutter.table, self.group.size
        )
        if self.group.size == 1:
            return TPState()
        for name, split in of_arguments:
            layers.cut_argument(self.cutter.modules[name], split, self.group)
        stretches = SequenceParallel(self.group)
        self._scatter(sequence_blocks, stretches)
        self._split(cuts)
        self._sync(of_kind(edits, Sync), sequence_blocks, stretches)
        self._gather(sequence_blocks, stretches)
        vocabulary = layers.vocab_shard(cuts[f"{head}.weight"], self.group) if f"{head}.weight" in cuts else None
        modules = self.cutter.modules
        summed = [
            modules.innermost(name) for name, edit in edits if edit == COPY_TO_TP and (name, REDUCE_FROM_TP) in edits
        ]
        return TPState(vocabulary, stretches, {inner: self.group.size for outer in summed for inner in outer.modules()})

    def _split(self, cuts: dict[str, ShardSpec]) -> None:
        entries = by_any_name(self.cutter.table)
        holders: dict[str, dict[str, ShardSpec]] = {}
        self.cutter.restate_counts(cuts, self.group.rank)
        for name, cut in {entries[name].name: cut for name, cut in cuts.items()}.items():
            for path in self.cutter.paths(name):
                holders.setdefault(parent(path), {})[leaf(path)] = cut
            self.cutter.cut(get_tensor(self.cutter.tree, entries[name].path), cut.dim, cut.partition.spans)
        for path, held in holders.items():
            module = self.cutter.tree.get_submodule(path)
            self.cutter.sum_gradients([getattr(module, bias) for bias in layers.adapt(module, held, self.group)])
            if (term := get_lora_adapter(module)) and "weight" in held:
                self._split_low_rank(path, module, term, held["weight"])
            if (rows := get_trainable_tokens(module)) and "weight" in held:
                self._split_rows(path, rows, held["weight"])
            # Dropout differs between ranks from where they have heads or columns of their own, to where those end.
            if layers.splits_outputs(module, held):
                hook_output(module, self._forking(path, is_own=True))
            elif linear.is_linear(module):
                hook_input(module, self._forking(path, is_own=False))
            elif not isinstance(module, nn.Embedding) and not any(cut.split.heads for cut in held.values()):
                hook_input(module, self._forking(path, is_own=True))
                hook_output(module, self._forking(path, is_own=False))

    def _split_low_rank(self, path: str, layer: Any, term: LoraAdapter, cut: ShardSpec) -> None:
        """One matrix is cut as the weight is. The other stays whole, and the layer's own syncs serve for both."""
        matrix, dim = lora_weight_along(layer, cut.dim)
        self.cutter.cut(matrix, dim, cut.partition.spans)
        self.cutter.sum_gradients([layer.lora_A.weight, layer.lora_B.weight])
        has_own_inputs = cut.dim != linear.output_dim(layer)
        hook_input(layer.lora_dropout, self._forking(path, is_own=has_own_inputs))
        if has_own_inputs:
            hook_output(layer.lora_dropout, self._forking(path, is_own=False))
            term.scale *= not cut.partition.is_padding_rank(self.group.rank)

    def _split_rows(self, path: str, rows: TrainableTokens, cut: ShardSpec) -> None:
        """Each is used by the rank that has its token."""
        if cut.dim != 0:
            raise Refusal(
                f"The plan splits {path.removeprefix('model.')} by features, but some of its rows train beside LoRA. "
                "Split it along dim=0, or name it in model.lora.train_also."
            )
        rows.own = layers.vocab_shard(cut, self.group).own
        self.cutter.sum_gradients([rows.values])

    def _sync(self, syncs: list[tuple[str, Sync]], sequence_blocks: list[str], stretches: SequenceParallel) -> None:
        entries = by_any_name(self.cutter.table)
        for name, sync in syncs:
            module = self.cutter.modules.innermost(name)  # a wrapper's own code must see whole values
            if sync == SYNC_STATISTICS:
                continue  # they are over the hidden features, which only a grid splits
            if sync.is_of_parameter:
                self.cutter.sum_gradients([get_tensor(self.cutter.tree, entries[f"{name}.{sync.what}"].path)])
                continue
            is_stretched = enclosing(name, sequence_blocks) is not None
            is_forward = sync.direction == "forward"
            whole = partial(reduce_from_tp_region if is_forward else copy_to_tp_region, group=self.group)
            move: TensorFn = (stretches.leave_part if is_forward else stretches.enter_part) if is_stretched else whole
            if is_forward or is_stretched:
                move = self._forking(f"{name}.{sync}", is_own=is_stretched and is_forward, move=move)
            if sync.what == "output":
                hook_output(module, move)
            else:
                hook_input(module, move, others=None if is_forward else partial(_if_differentiable, whole))
            if sync == COPY_TO_TP and (name, REDUCE_FROM_TP) in syncs:
                self.cutter.sum_gradients(list(module.parameters()))

    def _scatter(self, blocks: list[str], stretches: SequenceParallel) -> None:
        firsts = {parent(name): name for name in reversed(blocks)}.values()
        for name in blocks:  # any of them may begin a stage
            move = stretches.scatter if name in firsts else None
            hook_input(self.cutter.modules[name], self._forking(name, is_own=True, move=move))

    def _gather(self, blocks: list[str], stretches: SequenceParallel) -> None:
        for last in {parent(name): name for name in blocks}.values():
            hook_output(self.cutter.modules[last], self._forking(last, is_own=False, move=stretches.gather))
        self.cutter.sum_gradients(
            [parameter for name in blocks for parameter in self.cutter.modules[name].parameters()]
        )

    def _forking(self, name: str, is_own: bool, move: TensorFn | None = None) -> TensorFn:
        """`move`, after which random numbers are this rank's own, or else common to the group."""
        tree, rank = self.cutter.tree, self.group.rank if is_own else None

        def forking(tensor: torch.Tensor) -> torch.Tensor:
            if tree.training:
                seeds.fork(name, rank, tensor.device)
            return move(tensor) if move else tensor

        return forking


def _if_differentiable(move: TensorFn, tensor: torch.Tensor) -> torch.Tensor:
    return move(tensor) if tensor.requires_grad else tensor

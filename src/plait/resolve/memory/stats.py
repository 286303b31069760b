"""A model's blocks and ends, and which of them each rank of a layout has."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from plait.config.layout import Layout
from plait.kernels.attention import VARLEN_ATTENTION
from plait.kernels.flash import MIN_SAVED_SEQLEN
from plait.models.adapters import Adapters
from plait.models.structure import count_parameters, find_layers, get_hidden_size, head_name
from plait.parallel.compile import is_worth_compiling
from plait.parallel.pipeline.partition import layer_costs, refuse_too_many_stages, stage_starts
from plait.parallel.recompute import select_evenly
from plait.resolve.memory.counts import (
    Counts,
    ModuleCounter,
    RunMode,
    TensorSplits,
    TPShape,
    guessed_splits,
    sum_counts,
)
from plait.resolve.memory.workload import Workload
from plait.resolve.probe.runner import ExecutionConfig


class StageStats(NamedTuple):
    blocks: Counts
    replayed: Counts
    """Those of them that are recomputed."""
    replays: int


class RankStats(NamedTuple):
    """What one rank of a pipeline has."""

    stages: tuple[StageStats, ...]
    blocks: Counts
    block: Counts
    """The largest."""
    root: Counts
    """All that lies outside the blocks."""
    table: Counts
    head: Counts | None
    tied: float
    """The trained parameters that the pipeline's other end holds too."""


class _ModelCounts(NamedTuple):
    kinds: list[Counts]
    table: Counts
    head: Counts
    tied: Counts
    rest: Counts


@dataclass(frozen=True, eq=False)
class ModelStats:
    """Before a probe has given `way` and `splits`, the fast paths and the likeliest splits are taken to hold."""

    model: Any
    dtype: torch.dtype
    device: str
    workload: Workload
    adapters: Adapters | None = None
    execution: ExecutionConfig | None = None
    splits: TensorSplits | None = None
    _parts: dict[tuple[TPShape, bool], _ModelCounts] = field(default_factory=dict, init=False)
    _holdings: dict[tuple[Any, ...], dict[int, RankStats]] = field(default_factory=dict, init=False)

    @cached_property
    def blocks(self) -> list[str]:
        return find_layers(self.model)

    @cached_property
    def width(self) -> int:
        return get_hidden_size(self.model)

    @cached_property
    def is_tied(self) -> bool:
        return bool(self._ends["tied"])

    @cached_property
    def largest_whole(self) -> int:
        """Of the blocks and the tensors outside them, which fresh weights are drawn in."""
        outside = (parameter.numel() for named in self._ends.values() for _, parameter in named)
        return max([*outside, *(count_parameters(self.model.get_submodule(name)) for name in self._kinds.values())])

    @cached_property
    def reworks_logits(self) -> bool:
        settings = vars(self.model.config.get_text_config(decoder=True))
        return any(value for key, value in settings.items() if re.fullmatch(r"(final_)?logits?_(soft|scal)\w+", key))

    @cached_property
    def trains_rows(self) -> bool:
        """Of some tokens, beside LoRA. Backward then copies a chunk's slopes, to leave theirs out."""
        return bool(self.adapters and self.adapters.rows)

    @cached_property
    def rounds_frozen(self) -> bool:
        """Whether frozen weights are kept only in the dtype of the computation."""
        return self.adapters is not None or self.is_stored_rounded

    @cached_property
    def is_stored_rounded(self) -> bool:
        return self.workload.is_pretrained and self.model.config.dtype == self.dtype

    @cached_property
    def min_state_bytes(self) -> float:
        """The bytes of weights, gradients and optimizer state, if no rank held any of them twice."""
        own = self.by_pipeline_rank(Layout())[0]
        counts, master = sum_counts([own.blocks, own.root]), max(4, self.dtype.itemsize)
        return master * (2 + self.workload.num_optim_states) * counts.trained + self.dtype.itemsize * counts.frozen

    def is_compiled(self, layout: Layout) -> bool:
        return layout.tensor == layout.pipeline == 1 and self._compiles_when_whole

    def keeps_attention(self, replayed: Counts, length: float) -> bool:
        """Whether recomputed blocks keep flash attention's output, and so needn't run it again."""
        return self.device != "cpu" and self.dtype.itemsize == 2 and length >= MIN_SAVED_SEQLEN and not replayed.scores

    def by_pipeline_rank(self, layout: Layout, starts: tuple[int, ...] | None = None) -> dict[int, RankStats]:
        """By place in the pipeline. `starts` has the blocks before each stage, where a plan has cuts of its own."""
        division, is_compiled = TPShape.of(layout), self.is_compiled(layout)
        refuse_too_many_stages(layout, len(self.blocks))
        starts = starts or (stage_starts(self._costs, layout) if layout.pipeline > 1 else (0,))
        key = (division, layout.pipeline, starts, layout.recompute)
        if key not in self._holdings:
            parts, replayed = (
                self._divided(division, is_compiled),
                set(select_evenly(self.blocks, layout.recompute or 0)),
            )
            spans = [self.blocks[start:stop] for start, stop in pairwise([*starts, len(self.blocks)])]
            self._holdings[key] = {
                rank: self._holding(parts, spans[rank :: layout.pipeline], replayed, rank, layout.pipeline)
                for rank in range(layout.pipeline)
            }
        return self._holdings[key]

    def _holding(
        self, parts: _ModelCounts, spans: list[list[str]], replayed: set[str], rank: int, ranks: int
    ) -> RankStats:
        def of(names: list[str]) -> list[Counts]:
            return [parts.kinds[self._kind_of[name]] for name in names]

        again = [[name for name in span if name in replayed] for span in spans]
        stages = [
            StageStats(sum_counts(of(span)), sum_counts(of(own)), len(own))
            for span, own in zip(spans, again, strict=True)
        ]
        largest = max((own for span in spans for own in of(span)), key=lambda own: own[:2], default=Counts())
        is_first, is_last = rank == 0, rank == ranks - 1
        ends = [parts.table, parts.rest] * is_first + [parts.head] * is_last + [parts.tied] * (is_first or is_last)
        return RankStats(
            tuple(stages),
            sum_counts(stage.blocks for stage in stages),
            largest,
            sum_counts(ends),
            sum_counts([parts.table, parts.tied] * is_first),
            sum_counts([parts.head, parts.tied]) if is_last and self._head and self.workload.reads_logits else None,
            parts.tied.trained * (is_first != is_last),
        )

    def _divided(self, division: TPShape, is_compiled: bool) -> _ModelCounts:
        if (division, is_compiled) not in self._parts:
            is_eager = self.execution.attention == "eager" if self.execution else None
            running = RunMode(
                self.dtype.itemsize, self.device == "cpu", is_compiled, self.workload.has_dropout, is_eager
            )
            splits = self._splits if division.inner > 1 else {}
            counter = ModuleCounter(self.model, self.width, division, splits, self._low_ranks, running)
            ends = {end: counter.weights(named) for end, named in self._ends.items()}
            if self._head:
                ends["head"] = sum_counts(
                    [ends["head"], counter.head(self._head, self.model.get_submodule(self._head))]
                )
            for name, tokens in self.adapters.rows.items() if self.adapters else ():
                end = "head" if name == self._head else "tied" if self.is_tied else "table"
                ends[end] = sum_counts([ends[end], Counts(trained=len(tokens) * self.width)])
            kinds = [counter.block(name) for name in self._kinds.values()]
            self._parts[division, is_compiled] = _ModelCounts(kinds, **ends)
        return self._parts[division, is_compiled]

    @cached_property
    def _kind_of(self) -> dict[str, int]:
        """Blocks with equal tensors are counted once."""
        numbers: dict[tuple[Any, ...], int] = {}
        return {name: numbers.setdefault(self._signature(name), len(numbers)) for name in self.blocks}

    def _signature(self, block: str) -> tuple[Any, ...]:
        return tuple(
            (each.shape, each.requires_grad, name in (self.splits or ()), name.rpartition(".")[0] in self._low_ranks)
            for name, each in self.model.get_submodule(block).named_parameters(block)
        )

    @cached_property
    def _kinds(self) -> dict[int, str]:
        return {kind: name for name, kind in self._kind_of.items()}

    @cached_property
    def _ends(self) -> dict[str, list[tuple[str, nn.Parameter]]]:
        ends: dict[str, list[tuple[str, nn.Parameter]]] = {"table": [], "head": [], "tied": [], "rest": []}
        if isinstance(self.model, nn.Sequential):
            return ends
        inside = {parameter for name in self.blocks for parameter in self.model.get_submodule(name).parameters()}
        table = set(self.model.get_input_embeddings().parameters())
        head = set(self.model.get_submodule(self._head).parameters() if self._head else ())
        for name, parameter in self.model.named_parameters():
            if parameter not in inside:
                end = ("rest", "head", "table", "tied")[(parameter in head) + 2 * (parameter in table)]
                ends[end].append((name, parameter))
        return ends

    @cached_property
    def _head(self) -> str | None:
        return head_name(self.model)

    @cached_property
    def _costs(self) -> tuple[float, ...]:
        return layer_costs(self.model)

    @cached_property
    def _splits(self) -> TensorSplits:
        return guessed_splits(self.model) if self.splits is None else self.splits

    @cached_property
    def _low_ranks(self) -> dict[str, int]:
        return {name: layer.r["default"] for name, layer in self.adapters.layers.items()} if self.adapters else {}

    @cached_property
    def _compiles_when_whole(self) -> bool:
        is_by_row = (
            self.execution.attention == VARLEN_ATTENTION
            if self.execution
            else not isinstance(self.model, nn.Sequential)
        )
        return is_by_row and is_worth_compiling(self.model, Layout(), self.dtype, self.device)

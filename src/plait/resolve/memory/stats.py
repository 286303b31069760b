"""The sizes of a model's blocks, embeddings and head, and which of them each rank of a layout holds."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from plait.config.layout import Layout, suggest_fewer_stages
from plait.errors import Refusal
from plait.kernels.attention import VARLEN_ATTENTION
from plait.kernels.experts import GROUPED_EXPERTS
from plait.kernels.flash import MIN_SAVED_SEQLEN
from plait.models import linear, roles
from plait.models.adapters import Adapters
from plait.models.expert_sizes import ExpertSizes, expert_sizes_in
from plait.models.param_roles import Role, parameter_roles
from plait.models.quantization.qlora import Quantization
from plait.models.ref import ModelRef
from plait.models.structure import count_parameters, find_layers, get_hidden_size, head_name
from plait.models.vision import get_vision, is_vision
from plait.names import parent
from plait.parallel.compile import count_block_parameters, has_compilable_blocks, is_worth_compiling
from plait.parallel.context.apply import ContextSplit
from plait.parallel.fuse import should_fuse_pointwise
from plait.parallel.pipeline.partition import layer_costs, refuse_too_many_stages, stage_starts
from plait.parallel.recompute import select_evenly
from plait.resolve.memory.counts import (
    Counts,
    ModuleCounter,
    RunMode,
    TensorSplits,
    TPShape,
    guessed_splits,
    has_attention_interface,
    sum_counts,
)
from plait.resolve.memory.tower import TowerStats, count_tower
from plait.resolve.memory.workload import Workload
from plait.resolve.probe.runner import ExecutionConfig

ATTENTION_SLOWDOWN = {"cuda": 2.0, "cpu": 1.3}
"""How much longer attention takes for a multiply-add than a linear layer. Its backward computes the scores again."""


class StageStats(NamedTuple):
    blocks: Counts
    recomputed: Counts
    """The sum over those blocks that are under activation checkpointing."""
    num_recomputed: int


class RankStats(NamedTuple):
    """What one rank of a pipeline holds."""

    stages: tuple[StageStats, ...]
    blocks: Counts
    block: Counts
    """The largest block, with the activations of the one that saves the most."""
    root: Counts
    """All that lies outside the blocks."""
    table: Counts
    """The input embeddings."""
    head: Counts | None
    tied: float
    """The trained parameters that the pipeline's other end holds too."""
    vision: Counts | None = None
    """The part of `root` that is the tower and the projector, on the rank that runs them."""


class _ModelCounts(NamedTuple):
    kinds: list[Counts]
    table: Counts
    head: Counts
    tied: Counts
    rest: Counts
    vision: Counts


@dataclass(frozen=True, eq=False)
class ModelStats:
    """Until a probe has given `execution`, `splits` and `context`, the fast paths and the likeliest splits stand in."""

    model: Any
    dtype: torch.dtype
    device: str
    workload: Workload
    adapters: Adapters | None = None
    quantization: Quantization | None = None
    origin: ModelRef | None = None
    execution: ExecutionConfig | None = None
    splits: TensorSplits | None = None
    context: ContextSplit | None = None
    towers: dict[frozenset[str], TowerStats] = field(default_factory=dict, repr=False)
    """By the weights that train. Changed copies of these stats share it, since a dry pass takes a moment."""
    _counts: dict[tuple[TPShape, int, int, bool], _ModelCounts] = field(default_factory=dict, init=False)
    _by_rank: dict[tuple[Any, ...], dict[int, RankStats]] = field(default_factory=dict, init=False)

    @cached_property
    def blocks(self) -> list[str]:
        return find_layers(self.model)

    @cached_property
    def width(self) -> int:
        return get_hidden_size(self.model)

    @cached_property
    def tower(self) -> TowerStats | None:
        """It is `None` unless the model is given images."""
        if not (vision := get_vision(self.model)):
            return None
        adapted = {name for name in (self.adapters.weights if self.adapters else ()) if vision.contains(name)}
        trained = frozenset(adapted | {name for name, own in self._outer_parameters["vision"] if own.requires_grad})
        if trained not in self.towers:
            self.towers[trained] = count_tower(self.model, vision, self.dtype, self.workload, adapted)
        return self.towers[trained]

    @cached_property
    def teacher(self) -> "ModelStats | None":
        if (model := self.workload.teacher) is None:
            return None
        rows, images = self.workload.rows, self.workload.images
        workload = Workload(rows, trains=False, has_dropout=False, is_pretrained=True, images=images)
        return ModelStats(model, self.dtype, self.device, workload)

    def teachers_layout(self, layout: Layout) -> Layout:
        """Return how the teacher lies on the student's ranks."""
        assert self.teacher is not None
        if layout.pipeline > len(self.teacher.blocks):
            blocks = len(self.teacher.blocks)
            raise Refusal(f"The teacher has only {blocks} blocks. Set {suggest_fewer_stages(layout, blocks)}.")
        expert = layout.expert if self.teacher.mixture else 1
        return replace(layout, expert=expert, recompute=0, offload_activations=False)

    def image_token_cost(self, layout: Layout) -> float:
        """Return the tower's work for an image token, in weights that a token is multiplied by in the blocks.

        Tensor and context ranks share the blocks' work, but each does all of the tower's.
        """
        if not (tower := self.tower):
            return 0
        blocks, work = self.by_pipeline_rank(Layout())[0].blocks, tower.work
        passes = 2 + blocks.wgrad_weights / max(1, blocks.matmul_weights) if self.workload.trains else 1
        attention = ATTENTION_SLOWDOWN[self.device] * (work.attention + work.backward_attention)
        return layout.tensor * layout.context * (work.products + work.backward_products + attention) / passes

    def layer_costs(self, layout: Layout) -> tuple[float, ...]:
        """Return what the pipeline's stages are balanced by. The tower goes with the first block, if rows are known."""
        rows, (first, *others) = self.workload.rows, self._costs
        share = rows.images.mean / rows.mean / rows.together if rows else 0
        return first + (share and share * self.image_token_cost(layout)), *others

    @cached_property
    def streams(self) -> int:
        """The number of hidden states that a token carries from block to block."""
        if isinstance(self.model, nn.Sequential):
            return 1
        return roles.find_size(vars(self.model.config.get_text_config(decoder=True)), "altup_num_inputs") or 1

    @cached_property
    def mixture(self) -> ExpertSizes | None:
        """The sizes in the block that has the most experts."""
        return max(self._mixtures.values(), default=None)

    def expert_stacks(self, tp: TPShape) -> tuple[tuple[int, ...], ...]:
        """Return the shapes of that block's stacked weights on one tensor rank."""
        return tuple(
            tuple(tp.shard_shape(self._splits.get(name) if tp.inner > 1 else None, shape))
            for name, shape in self._stacks.items()
        )

    @cached_property
    def _mixtures(self) -> dict[str, ExpertSizes]:
        return {name: own for block in self._kinds.values() for name, own in expert_sizes_in(self.model, block).items()}

    @cached_property
    def _stacks(self) -> dict[str, torch.Size]:
        modules = [(name, sizes) for name, sizes in self._mixtures.items() if sizes == self.mixture]
        names = [f"{name}.{own}" for name, sizes in modules[:1] for own in sizes.stacks]
        return {name: stack.shape for name in names if (stack := self.model.get_parameter(name)).ndim == 3}

    @cached_property
    def per_layer_input_width(self) -> int:
        """The width of the embeddings that some models look up for all their layers at once."""
        modules = self.model.named_modules()
        return sum(own.embedding_dim for name, own in modules if isinstance(own, nn.Embedding) and "per_layer" in name)

    def shared_kv_width(self, tp: TPShape) -> int:
        """The width on one tensor rank of the keys and values that some layers keep for later ones."""
        return sum(
            2 * tp.shard_size(self._splits.get(name) if tp.inner > 1 else None, width)
            for name, width in self._shared_keys.items()
        )

    @cached_property
    def _shared_keys(self) -> dict[str, int]:
        """The weights that project such keys, with their widths."""
        return {
            f"{name}.{own}.weight": linear.out_features(child)
            for name, module in self.model.named_modules()
            if any(value is True and re.fullmatch(r"stores?_\w*kv", key) for key, value in vars(module).items())
            for own, child in module.named_children()
            if own.startswith("k") and linear.is_linear(child)
        }

    @cached_property
    def is_tied(self) -> bool:
        return bool(self._outer_parameters["tied"])

    @cached_property
    def largest_init_unit(self) -> int:
        """The size of the largest block or tensor outside the blocks. Fresh weights are drawn in such units."""
        outside = (parameter.numel() for named in self._outer_parameters.values() for _, parameter in named)
        return max([*outside, *(count_parameters(self.model.get_submodule(name)) for name in self._kinds.values())])

    @cached_property
    def transforms_logits(self) -> bool:
        settings = vars(self.model.config.get_text_config(decoder=True))
        return any(value for key, value in settings.items() if re.fullmatch(r"(final_)?logits?_(soft|scal)\w+", key))

    @cached_property
    def trains_rows(self) -> bool:
        """Whether some tokens' rows train beside LoRA. Backward then copies the gradient of a chunk of logits."""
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
        frozen = self.dtype.itemsize * counts.frozen + counts.packed_bytes
        return 2 * master * counts.trained + counts.state_bytes + frozen

    def is_compiled(self, layout: Layout) -> bool:
        return self._may_be_varlen and self._is_worth_compiling and has_compilable_blocks(layout)

    def is_gathered(self, module: nn.Module) -> bool:
        """Whether a module of a block works on whole sequences under context parallel."""
        if self.context is not None:
            return type(module).__name__ in self.context.gathered
        is_attention = "attention" in type(module).__name__.lower()
        return is_attention and not (self._may_be_varlen and has_attention_interface(module))

    def saves_attention(self, layout: Layout, recomputed: Counts, length: float) -> bool:
        """Whether recomputed blocks keep varlen attention's output, and so needn't run it again."""
        return (
            self.device != "cpu"
            and self.dtype.itemsize == 2
            and not layout.recompute_attention
            and length >= MIN_SAVED_SEQLEN
            and not recomputed.score_bytes
        )

    def by_pipeline_rank(self, layout: Layout, starts: tuple[int, ...] | None = None) -> dict[int, RankStats]:
        """`starts` has the first block of each stage, if the plan sets its own split points."""
        tp, is_compiled = TPShape.of(layout), self.is_compiled(layout)
        refuse_too_many_stages(layout, len(self.blocks))
        starts = starts or (stage_starts(self.layer_costs(layout), layout) if layout.pipeline > 1 else (0,))
        key = (tp, layout.expert, layout.context, layout.pipeline, starts, layout.recompute)
        if key not in self._by_rank:
            counts = self._count_modules(tp, layout.expert, layout.context, is_compiled)
            recomputed = set(select_evenly(self.blocks, layout.recompute or 0))
            spans = [self.blocks[start:stop] for start, stop in pairwise([*starts, len(self.blocks)])]
            self._by_rank[key] = {
                rank: self._rank_stats(counts, spans[rank :: layout.pipeline], recomputed, rank, layout.pipeline)
                for rank in range(layout.pipeline)
            }
        return self._by_rank[key]

    def _rank_stats(
        self, counts: _ModelCounts, spans: list[list[str]], recomputed: set[str], rank: int, ranks: int
    ) -> RankStats:
        def of(names: list[str]) -> list[Counts]:
            return [counts.kinds[self._kind_of[name]] for name in names]

        recomputed_spans = [[name for name in span if name in recomputed] for span in spans]
        stages = [
            StageStats(sum_counts(of(span)), sum_counts(of(own)), len(own))
            for span, own in zip(spans, recomputed_spans, strict=True)
        ]
        blocks = [own for span in spans for own in of(span)] or [Counts()]
        saved = max(own.saved_bytes for own in blocks)
        largest = max(blocks, key=lambda own: (own.trained, own.frozen, own.packed_bytes))._replace(
            saved_bytes=saved,
            mlp_bytes=saved - max(own.saved_bytes - own.mlp_bytes for own in blocks),
            untiled_bytes=saved - max(own.saved_bytes - own.untiled_bytes for own in blocks),
            untiled_mlp_bytes=max(own.untiled_mlp_bytes for own in blocks),
            score_bytes=max(own.score_bytes for own in blocks),
            dispatch_bytes=max(own.dispatch_bytes for own in blocks),
            dequantizing_bytes=max(own.dequantizing_bytes for own in blocks),
        )
        is_first, is_last = rank == 0, rank == ranks - 1
        ends = [counts.table, counts.rest, counts.vision] if is_first else []
        if is_last:
            ends.append(counts.head)
        if is_first or is_last:
            ends.append(counts.tied)
        return RankStats(
            tuple(stages),
            sum_counts(stage.blocks for stage in stages),
            largest,
            sum_counts(ends),
            sum_counts([counts.table, counts.tied]) if is_first else Counts(),
            sum_counts([counts.head, counts.tied]) if is_last and self._head and self.workload.reads_logits else None,
            counts.tied.trained * (is_first != is_last),
            counts.vision if is_first and get_vision(self.model) else None,
        )

    def _count_modules(self, tp: TPShape, expert: int, context: int, is_compiled: bool) -> _ModelCounts:
        if (key := (tp, expert, context, is_compiled)) not in self._counts:
            counter = self._counter(*key)
            ends = {end: counter.weights(named) for end, named in self._outer_parameters.items()}
            if self._head:
                ends["head"] = sum_counts(
                    [ends["head"], counter.head(self._head, self.model.get_submodule(self._head))]
                )
            in_vision = ((name, own) for name, own in self.model.named_modules() if is_vision(self.model, name))
            ends["vision"] = sum_counts([ends["vision"], counter.adapters(in_vision)])
            token_rows = self.adapters.rows if self.adapters else {}
            for name, tokens in token_rows.items():
                end = "head" if name == self._head else "tied" if self.is_tied else "table"
                rows = counter.trained((len(tokens), self.width), "embedding", len(tokens) * self.width)
                ends[end] = sum_counts([ends[end], rows])
            kinds = [counter.block(name) for name in self._kinds.values()]
            self._counts[key] = _ModelCounts(kinds, **ends)
        return self._counts[key]

    def _counter(self, tp: TPShape, expert: int, context: int, is_compiled: bool) -> ModuleCounter:
        execution, lora, has_dropout = self.execution, self.adapters and self.adapters.config, self.workload.has_dropout
        mode = RunMode(
            itemsize=self.dtype.itemsize,
            is_cpu=self.device == "cpu",
            is_compiled=is_compiled,
            has_dropout=has_dropout,
            is_eager=execution.attention == "eager" if execution else None,
            groups_experts=execution is None or execution.experts == GROUPED_EXPERTS,
            has_dora=bool(lora and lora.use_dora),
            has_lora_dropout=bool(lora and lora.lora_dropout and has_dropout),
            fuses_pointwise=should_fuse_pointwise(self.device, self.dtype, count_block_parameters(self.model)),
        )
        return ModuleCounter(
            model=self.model,
            width=self.width,
            tp=tp,
            splits=self._splits if tp.inner > 1 else {},
            lora_ranks=self._lora_ranks,
            mode=mode,
            workload=self.workload,
            roles=self._roles,
            quantization=self.quantization,
            streams=self.streams,
            expert_ranks=expert,
            context_ranks=context,
            gathered=self.is_gathered,
        )

    @cached_property
    def _roles(self) -> dict[str, Role]:
        return parameter_roles(self.model)

    @cached_property
    def _kind_of(self) -> dict[str, int]:
        """Blocks with equal tensors are counted once."""
        numbers: dict[tuple[Any, ...], int] = {}
        return {name: numbers.setdefault(self._signature(name), len(numbers)) for name in self.blocks}

    def _signature(self, block: str) -> tuple[Any, ...]:
        ranks = self._lora_ranks
        tensors = (
            (each.shape, each.requires_grad, name in (self.splits or ()), ranks.get(name) or ranks.get(parent(name)))
            for name, each in self.model.get_submodule(block).named_parameters(block)
        )
        return *tensors, *expert_sizes_in(self.model, block).values()

    @cached_property
    def _kinds(self) -> dict[int, str]:
        return {kind: name for name, kind in self._kind_of.items()}

    @cached_property
    def _outer_parameters(self) -> dict[str, list[tuple[str, nn.Parameter]]]:
        ends: dict[str, list[tuple[str, nn.Parameter]]] = {end: [] for end in _ModelCounts._fields[1:]}
        if isinstance(self.model, nn.Sequential):
            return ends
        inside = {parameter for name in self.blocks for parameter in self.model.get_submodule(name).parameters()}
        table = set(self.model.get_input_embeddings().parameters())
        head = set(self.model.get_submodule(self._head).parameters() if self._head else ())
        for name, parameter in self.model.named_parameters():
            if parameter not in inside:
                end = ("rest", "head", "table", "tied")[(parameter in head) + 2 * (parameter in table)]
                ends["vision" if is_vision(self.model, name) else end].append((name, parameter))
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
    def _lora_ranks(self) -> dict[str, int]:
        adapters = self.adapters
        return {name: adapters.rank(name) for name in (*adapters.layers, *adapters.parameters)} if adapters else {}

    @cached_property
    def _may_be_varlen(self) -> bool:
        if self.execution:
            return self.execution.attention == VARLEN_ATTENTION
        return not isinstance(self.model, nn.Sequential)

    @cached_property
    def _is_worth_compiling(self) -> bool:
        return is_worth_compiling(self.model, self.dtype, self.device)

"""Running the tiny model as the engine would run the real one, and comparing loss and gradients with a reference."""

import copy
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import lcm
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from plait.config.layout import Layout
from plait.data.batch import NO_TARGET, Batch, InputLimits
from plait.data.images.rows import IMAGE_INPUTS, image_keys
from plait.data.packing import Packing, PackingMode, collate
from plait.data.prefixes import with_prefixes
from plait.distributed.comm import Group, ThreadGroup, run_on_threads
from plait.distributed.mesh import Axis, Mesh, axes_of
from plait.errors import first_line
from plait.kernels.fp64 import force_fp64
from plait.models.adapters import Adapters
from plait.models.lora_layers import MAGNITUDES
from plait.models.moe import balancing_loss, has_balancing_loss
from plait.models.positions import rotary_threshold
from plait.models.structure import copy_module, get_tensor, set_tensor, tensors_with_names, vocabulary_size
from plait.models.tiny import CannotShrink, perturb, random_tokens
from plait.models.tiny.images import ExampleRow, example_row
from plait.models.vision import get_vision
from plait.names import leaf, parent
from plait.parallel.context.apply import ContextSplit
from plait.parallel.model import CausalLMWithLoss, MicroBatchContext
from plait.parallel.output import Output, cross_entropy
from plait.parallel.parallelize import ParallelConfig, ParallelModel, parallelize
from plait.parallel.pipeline.p2p import FlatTree
from plait.parallel.pipeline.stage import StageDeps, placeholder
from plait.parallel.replace import EditedModel, edit_model, enable_trainable_tokens
from plait.parallel.sharding import ParamSpec
from plait.plan.edits import Edits, Factory, Recompute
from plait.resolve.probe.cache import note_trial_error

_CPU = torch.device("cpu")
_ROW_LENGTHS = (19, 16, 8, 8, 2, 13, 4)
"""The two rows of 8 are always packed together, so that a row longer than a sliding window starts mid-sequence."""
_UNPACKED_ROWS = 2
"""The last rows run alone: without neighbours or padding transformers may skip the mask, which is another path."""
_IMAGE_ROWS = (([(2, 2), (1, 2)], 2), ([(2, 1)], 2), ([(2, 1)], 1), ([(2, 2)], 2))
"""The images' sizes and the text around them, in rows that a model with a tower gets too. The last runs alone.

The middle two fit into the length of the first, so that an image comes mid-sequence however rows are packed.
"""
_PREFIX_ROWS = ((0, 10, 16), (0, 10, 13), (1, 3, 15), (0, 10, 11), (1, 3, 12), (2, 1, 7), (0, 10, 12))
"""Each row's prompt, that prompt's length and its own. One prompt is longer than a tiny model's window and chunk, and
one shorter. No row passes its rotary threshold."""
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4}
_ONE_RANK = Layout()

Gradients = dict[torch.Tensor, torch.Tensor]
"""Each parameter's gradient."""


class CannotProbe(Exception):
    """Says why nothing can be tried on this model's tiny model."""


@dataclass(frozen=True)
class ExecutionConfig:
    """How a model is run. The defaults are what transformers itself does, and need no probe."""

    attention: str = "eager"
    packing: PackingMode = PackingMode.ALONE
    backbone: str | None = None
    """The module whose output the head reads. With it, the head runs in chunks and only at targets."""
    experts: str = "eager"


class ParityRunner:
    """Passes copies of a tiny model through `parallelize`, and tells whether they still match the reference.

    The reference is the tiny model with LoRA and the plan's replacements, run on one row at a time in eager attention.
    """

    def __init__(self, tiny: Any, replacements: Mapping[str, Factory], adapters: Adapters | None = None) -> None:
        edited = _edit_tiny_model(copy_module(tiny), replacements, adapters)  # drawing images runs `tiny`
        self.blocks, self.layers = edited.architecture.blocks, edited.architecture.layers

        self._rows = _draw_rows(tiny)
        self._batch = _batch_of(tiny, self._rows)
        self._alone = [*range(len(_ROW_LENGTHS))[-_UNPACKED_ROWS:], *range(len(_ROW_LENGTHS), len(self._rows))[-1:]]
        # Two rows with one image each share a call of the tower, and the others don't.
        self._image_tokens_per_call = 2 * min((row.image_tokens for row in self._batch.rows if row.images), default=0)
        for self.dtype in _TOLERANCES:  # some models can't run in fp64
            self._template = edited.clone()
            if self.dtype == torch.float64:
                self._template.tree.double()  # `to` would make a complex rotary table real
            try:
                self._run_reference()
            except Exception as error:
                note_trial_error(failure := error)
            else:
                return
        raise CannotProbe(f"a tiny model fails to run ({first_line(failure)})")

    def on_shared_prefixes(self) -> "ParityRunner":
        """Return a runner whose rows begin alike, and compute those tokens once."""
        runner = copy.copy(self)
        prompts, own = random_tokens(self.tiny, (2, len(_PREFIX_ROWS), max(_ROW_LENGTHS)))
        runner._rows = [
            ExampleRow(torch.cat([prompts[prompt, :start], ids[start:length]]), {}, {})
            for ids, (prompt, start, length) in zip(own, _PREFIX_ROWS, strict=True)
        ]
        runner._batch, runner._alone = _batch_of(self.tiny, runner._rows, [own[1] for own in _PREFIX_ROWS]), []
        runner._batch.rows = with_prefixes(runner._batch) or []
        runner._run_reference()
        return runner

    def with_prompts(self) -> "ParityRunner":
        """Return a runner whose rows have targets only in their second halves."""
        runner = copy.copy(self)
        runner._batch = _batch_of(self.tiny, self._rows, [len(row.ids) // 2 for row in self._rows])
        runner._run_reference()
        return runner

    @torch.no_grad()
    def draws_randomly(self) -> bool:
        """Return whether a pass in training mode takes random numbers, as dropout and a router's jitter do."""
        tiny, before = self._template.clone().tree["model"].train(), torch.get_rng_state()
        enable_trainable_tokens(tiny, _CPU)
        try:
            with force_fp64(self.dtype):
                tiny(**self._rows[0].inputs(self.dtype), use_cache=False)
        except Exception as error:
            note_trial_error(error)
            return True
        return not torch.equal(before, torch.get_rng_state())

    @property
    def names(self) -> dict[torch.Tensor, list[str]]:
        """The names of each of the reference's tensors."""
        return {get_tensor(self._reference.tree, path): names for path, names in self._reference.names.items()}

    def root(self, execution: ExecutionConfig) -> CausalLMWithLoss:
        """Return a root around the reference itself, for a caller that makes its own comparison."""
        root = parallelize(self._reference, self._config(execution, Group())).root
        assert isinstance(root, CausalLMWithLoss)
        return root

    def matches(self, execution: ExecutionConfig) -> bool:
        return self.fault(execution) is None

    def matches_with_recompute(self, execution: ExecutionConfig, names: Collection[str]) -> bool:
        return self.fault(execution, self.recompute_edits(names)) is None

    def recompute_edits(self, names: Collection[str]) -> Edits:
        """The tiny model has fewer blocks, so a module stands for all of its class."""
        classes = {type(self.modules[name]) for name in names if name in self.modules}
        return [(name, Recompute()) for name, module in self.modules.items() if type(module) in classes]

    def fault(
        self,
        execution: ExecutionConfig,
        edits: Edits = (),
        layout: Layout = _ONE_RANK,
        stage_deps: StageDeps | None = None,
        context: ContextSplit | None = None,
        tiled: frozenset[str] = frozenset(),
        only_at_targets: frozenset[str] = frozenset(),
    ) -> str | None:
        """Describe what goes wrong with `edits` on the layout's ranks, or return `None` if nothing.

        With `stage_deps`, a pipeline stage ends after every layer, and has only the tensors that they give it.
        """
        edits = [(name, edit) for name, edit in edits if name in self.modules]
        groups = ThreadGroup.connected(layout.tensor * lcm(layout.expert, layout.context))
        try:
            configs = [self._config(execution, group, edits, layout, stage_deps, context) for group in groups]
            configs = [replace(config, tiled=tiled, only_at_targets=only_at_targets) for config in configs]
            models = [parallelize(self._template.clone(), config) for config in configs]
            if len(models) == 1:
                results = [self._forward_backward(models[0], execution)]
            else:
                results = run_on_threads(groups, lambda rank: self._forward_backward(models[rank], execution))
        except Exception as error:  # a crash is as wrong as a difference
            note_trial_error(error)
            return f"a tiny model fails with {type(error).__name__}: {first_line(error).rstrip('.')}"
        if not all(self.is_close(loss, self._loss, self._loss) for loss, _ in results):
            return "the loss changes"
        # Backward goes wrong from some point on, and the last parameter that differs is nearest to that point.
        for name, expected in reversed(self._gradients.items()):
            spec = models[0].table[name]
            by_rank = [own[get_tensor(model.root, spec.path)] for model, (_, own) in zip(models, results, strict=True)]
            if not self._gradient_matches(spec, by_rank, expected, layout.tensor):
                return f"the gradient of {name} changes"
        return None

    @torch.no_grad()
    def ignores_zero_token_types(self) -> bool:
        if "token_type_ids" not in inspect.signature(self.tiny.forward).parameters:
            return False
        run = partial(self.tiny, input_ids=(ids := self._rows[0].ids[None]), use_cache=False, return_dict=True)
        try:
            with force_fp64(self.dtype):
                return torch.equal(run().logits, run(token_type_ids=torch.zeros_like(ids)).logits)
        except Exception as error:
            note_trial_error(error)
            return False

    def is_close(self, actual: torch.Tensor, expected: torch.Tensor, scale: torch.Tensor) -> bool:
        return bool(((actual - expected).abs() <= _TOLERANCES[self.dtype] * scale.abs()).all())

    def _run_reference(self) -> None:
        self._reference = self._template.clone()
        self.tiny, self.modules = self._reference.tree["model"], self._reference.modules
        enable_trainable_tokens(self.tiny, _CPU)
        with force_fp64(self.dtype):
            inputs = [row.inputs(self.dtype) for row in self._rows]
            logits = [self.tiny(**own, use_cache=False, return_dict=True).logits[0, :-1] for own in inputs]
            targets = [torch.from_numpy(self._batch.labels[row.index, 1 : len(row)]) for row in self._batch.rows]
            loss = nn.functional.cross_entropy(torch.cat(logits), torch.cat(targets), reduction="sum")
            balanced = zip(self._batch.rows, inputs, strict=True) if has_balancing_loss(self.tiny) else []
            terms = [row.targets * balancing_loss(self.tiny, **own) for row, own in balanced]
            loss, self.adds_balancing_loss = sum(terms, loss), any(terms)
        gradients = _gradients(loss, self.tiny)
        self._loss = loss.detach()
        self._gradients = {names[0]: gradients[tensor] for tensor, names in self.names.items() if tensor in gradients}
        self._largest = max(gradient.abs().max() for gradient in gradients.values() if gradient.numel())

    def _config(
        self,
        execution: ExecutionConfig,
        group: Group,
        edits: Edits = (),
        layout: Layout = _ONE_RANK,
        stage_deps: StageDeps | None = None,
        context: ContextSplit | None = None,
    ) -> ParallelConfig:
        """Nothing is left for FSDP to do, and each rank runs all pipeline stages, one after the other."""
        layout = replace(layout, data=None, replicas=1, zero=0, offload="none", offload_activations=False)
        return ParallelConfig(
            _ThreadMesh(group, layout),
            replace(layout, data=layout.data_ranks),
            self.dtype,
            edits,
            execution.attention,
            execution.backbone,
            execution.experts,
            split_points=list(range(1, len(self.layers) + 1)) if stage_deps else [],
            stage_deps=stage_deps or StageDeps(),
            context=context or ContextSplit(),
            image_tokens_per_call=self._image_tokens_per_call,
        )

    def _forward_backward(self, model: ParallelModel, execution: ExecutionConfig) -> tuple[torch.Tensor, Gradients]:
        assert isinstance(model.root, CausalLMWithLoss)
        model.root.eval()
        # Expert ranks all have every row, so each counts for a different share of the loss.
        ranks = model.config.mesh.group("expert")
        share = (ranks.rank + 1) / sum(range(ranks.size + 1))
        losses = self._forward(model.root, model, execution.packing, share)
        if model.weight_grads is not None:
            model.weight_grads.take(model.blocks)  # from gradients that a layer took for itself, in its forward
        parameters = [each for each in model.root.parameters() if each.is_floating_point()]
        for context, loss in losses.items():
            with model.root.activate(context):
                (share * loss).backward(inputs=parameters)
        gradients: Gradients = {own: torch.zeros_like(own) if own.grad is None else own.grad for own in parameters}
        if model.weight_grads is not None:
            for deferred in chain.from_iterable(model.weight_grads.take(model.blocks).values()):
                gradients[deferred.weight] = gradients[deferred.weight] + deferred.gradient()
        return torch.stack([*losses.values()]).sum().detach(), gradients

    def _gradient_matches(
        self, spec: ParamSpec, by_rank: list[torch.Tensor], expected: torch.Tensor, tensor_ranks: int
    ) -> bool:
        for chunk in spec.chunks:
            # FSDP would add up those of expert and context ranks. Tensor ranks have terms or copies.
            terms: dict[int, list[torch.Tensor]] = {}
            for rank, local in chunk.holders.items():
                terms.setdefault(0 if spec.partial_axes else rank % tensor_ranks, []).append(by_rank[rank][local.index])
            actual = torch.stack([torch.stack(own).sum(0) for own in terms.values()])
            if not self.is_close(actual, expected[chunk.region.index], self._largest):
                return False
        return True

    def _forward(
        self, root: CausalLMWithLoss, model: ParallelModel, mode: PackingMode, scale: float
    ) -> dict[MicroBatchContext, torch.Tensor]:
        """Return each micro-batch's loss, under its context on the last stage."""

        def loss_fn(output: Output) -> torch.Tensor:
            return cross_entropy(output, scale)[0]

        threshold, multiple = rotary_threshold(self.tiny.config), root.tp_state.activations.batch_multiple
        packing = Packing(mode, budget=1024, max_packed_length=threshold, batch_multiple=multiple)
        rows = sorted(packing.split(self._batch, 1)[0], key=lambda group: group.indices)
        alone = [rows[index] for index in self._alone]
        groups = packing.micro_batches([row for row in rows if row not in alone]) + alone
        micro_batches = [collate(self._batch, group, packing, _CPU) for group in groups]
        if model.config.mesh.coordinate.expert:
            micro_batches.reverse()  # so that the ranks exchange different numbers of tokens
        received: list[FlatTree | None] = [None] * len(micro_batches)
        for stage in model.partition.stages:
            pairs = zip(micro_batches, received, strict=True)
            contexts = [MicroBatchContext(micro_batch, stage, loss_fn, inputs) for micro_batch, inputs in pairs]
            for context in contexts:
                context.reads_only_targets = True
            with _only_tensors_of(stage.index, model):
                losses = [root(context) for context in contexts]
            received = [context.to_send for context in contexts]
        return dict(zip(contexts, losses, strict=True))


class _ThreadMesh(Mesh):
    """A mesh whose ranks are threads. FSDP has none of its axes, and no two that a group spans are larger than 1."""

    def __init__(self, group: Group, layout: Layout) -> None:
        axes = [Axis(axis.name, axis.size) if axis.size > 1 else axis for axis in axes_of(replace(layout, pipeline=1))]
        super().__init__(axes, group.rank, _CPU)
        self._threads = dict(zip(self.shape, group.subgroups(tuple(self.shape.values())), strict=True))

    def group(self, *axes: str) -> Group:
        return next((self._threads[axis] for axis in self.shape.ordered(axes)), Group())


def _batch_of(tiny: Any, rows: list[ExampleRow], prompt_lengths: Sequence[int] = (0,)) -> Batch:
    ids = pad_sequence([row.ids for row in rows], batch_first=True, padding_value=NO_TARGET)
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < torch.tensor(prompt_lengths)[:, None], NO_TARGET)
    inputs = {"input_ids": ids.clamp(min=0), "attention_mask": ids >= 0, "labels": labels}
    keys = image_keys(tiny)
    images = {IMAGE_INPUTS: [row.images or None for row in rows]} if keys else {}
    return Batch(inputs | images, InputLimits(vocabulary_size(tiny), images=keys))


def _draw_rows(tiny: Any) -> list[ExampleRow]:
    ids = random_tokens(tiny, (len(_ROW_LENGTHS), max(_ROW_LENGTHS)))
    rows = [ExampleRow(row[:length], {}, {}) for row, length in zip(ids, _ROW_LENGTHS, strict=True)]
    if not (vision := get_vision(tiny)):
        return rows
    try:
        return rows + [example_row(tiny, vision, sizes, text) for sizes, text in _IMAGE_ROWS]
    except CannotShrink as reason:
        raise CannotProbe(f"a tiny tower fails to run ({reason})") from None


def _edit_tiny_model(tiny: Any, replacements: Mapping[str, Factory], adapters: Adapters | None) -> EditedModel:
    """Apply the edits whose modules the tiny model has. Every parameter trains, and none is left at zero."""
    present = dict(tiny.named_modules())
    factories = {name: factory for name, factory in replacements.items() if name in present}
    try:
        adapters = _shrink_adapters(adapters, present, vocabulary_size(tiny)) if adapters else None
        edited = edit_model(tiny, adapters, factories, {}, seed=0).clone()  # a factory may reuse its tensors
    except Exception as error:
        raise CannotProbe(f"the plan's replacements fail on a tiny model ({first_line(error)})") from error
    for tensor, paths in tensors_with_names(edited.tree).items():
        if not (isinstance(tensor, nn.Parameter) and tensor.is_floating_point()):
            continue
        start = float(leaf(paths[0]) == MAGNITUDES)
        parameter = nn.Parameter(torch.full(tensor.shape, start)) if tensor.is_meta else tensor.requires_grad_()
        if tensor.is_meta or paths[0] in edited.new:  # LoRA's are on the meta device
            perturb([parameter])
        for path in paths:
            set_tensor(edited.tree, path, parameter)
    edited.tree.eval()
    return edited


def describe_adapters(adapters: Adapters) -> object:
    """Return all that the runner reads of LoRA's settings, as plain data for the cache's key."""
    layers = [(name, adapters.rank(name), adapters.scale(name)) for name in adapters.layers | adapters.parameters]
    return layers, sorted(adapters.rows), adapters.config.lora_dropout, adapters.config.use_dora


def _shrink_adapters(adapters: Adapters, present: Collection[str], vocabulary: int) -> Adapters:
    config = copy.copy(adapters.config)
    config.trainable_token_indices = {name: list(range(0, vocabulary, 3)) for name in adapters.rows if name in present}
    layers = {name: layer for name, layer in adapters.layers.items() if name in present}
    parameters = {name: layer for name, layer in adapters.parameters.items() if parent(name) in present}
    return replace(adapters, config=config, layers=layers, parameters=parameters)


@contextmanager
def _only_tensors_of(stage: int, model: ParallelModel) -> Iterator[None]:
    """Put placeholders where a rank that had only this pipeline stage would have them."""
    root, all_paths = model.root, tensors_with_names(model.root)
    hidden: dict[str, torch.Tensor] = {}
    for spec in model.table.values():
        tensor = get_tensor(root, spec.path)
        if stage not in model.partition.stages_using([spec.name, *spec.aliases], tensor):
            hidden |= dict.fromkeys(all_paths[tensor], tensor)
    try:
        for path, tensor in hidden.items():
            set_tensor(root, path, placeholder(tensor, root.dtype, tensor.device))
        yield
    finally:
        for path, tensor in hidden.items():
            set_tensor(root, path, tensor)


def _gradients(loss: torch.Tensor, model: nn.Module) -> Gradients:
    parameters: list[torch.Tensor] = [each for each in model.parameters() if each.is_floating_point()]
    return dict(zip(parameters, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True))

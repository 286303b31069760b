"""The two sides of a check, the reference and the engine under test, and the comparison of their tensors."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, groupby, islice
from math import inf, isfinite
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from plait import seeds
from plait.config.layout import Layout
from plait.data.batch import NO_TARGET
from plait.distributed.job import DeviceType
from plait.distributed.mesh import CONTEXT_AXES
from plait.distributed.sync import all_gather_call
from plait.engine.config import EngineConfig
from plait.engine.engine import Engine
from plait.engine.loss import Result
from plait.engine.optim.factories import OptimizerFactory
from plait.errors import Refusal, first_line
from plait.kernels.fp64 import at_least_fp32, force_fp64
from plait.models.adapter_layout import stack_experts
from plait.models.experts import is_experts
from plait.models.moe import balancing_loss, has_balancing_loss
from plait.models.param_roles import parameter_roles
from plait.models.positions import rotary_threshold
from plait.models.structure import get_tensor
from plait.models.tiny import random_tokens
from plait.models.vision import Vision
from plait.names import enclosing, leaf, parent
from plait.parallel.context.apply import ContextParallel
from plait.parallel.decoder import DecodeConfig
from plait.parallel.replace import replace_modules
from plait.parallel.sharding import ParamSpec, Region, local_shards, local_tensor, to_local
from plait.plan.edits import Edits, Factory
from plait.plan.plan import copy_edits, set_tp_regions
from plait.resolve.auto_layout import PRECISIONS
from plait.resolve.memory.workload import Workload
from plait.resolve.plan import default_plan
from plait.resolve.probe.probe import ProbeResult
from plait.resolve.resolve import DeviceSpec, Resolved, Resolver
from plait.tools.check.images import (
    SEVERAL,
    SQUARE,
    TALL,
    TokenBatch,
    row_images,
    row_lengths,
    stock_image_inputs,
    with_pictures,
)
from plait.tools.check.models import TinyModel, cast, hf_name, parameter_adapters
from plait.tools.check.optimizers import OptimizerFailure, ReferenceOptimizer
from plait.tools.check.quantized import QuantizedBase
from plait.tools.check.router_bias import BIAS_UPDATE_RATE, ReferenceBias
from plait.tools.check.verdict import TOLERANCES, Difference

Tensors = dict[str, torch.Tensor]

_LENGTHS = (27, 4, 14, 9, 9, 21, 3)
_PICTURES = (SEVERAL, (), SQUARE, SQUARE, TALL, TALL, ())
CLIP = 0.01
"""The norm is so low that every step is clipped."""
_EXACT_FACTOR = 0.5
"""The update must scale its gradients, and this rounds none."""


@dataclass(frozen=True)
class ReferenceStep:
    loss: float
    norm: float
    gradients: Tensors
    """They are taken before clipping."""
    clipped: Tensors
    weights: Tensors
    """They are taken after the update."""


@dataclass(frozen=True)
class Measurement:
    losses: torch.Tensor
    """There is one for each target."""
    gradients: Tensors
    """They are the gradients of the mean loss."""

    @property
    def is_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in (self.losses, *self.gradients.values()))


def make_batches(layout: Layout, model: nn.Module, positions: int | None, vision: Vision | None) -> list[TokenBatch]:
    """Make one batch with several micro-batches for each rank, and one that leaves some ranks idle.

    Only one row of the second has pictures, so that the other ranks have none. If the layout shares prefixes, all rows
    begin with parts of one prompt.
    """
    with seeds.keyed("check"):
        counts = 3 + 2 * layout.data_ranks * layout.pipeline, 3
        full, few = (_batch(count, model, positions, bool(layout.share_prefixes)) for count in counts)
        return [with_pictures(full, model, vision, _PICTURES * 2), with_pictures(few, model, vision, [SEVERAL])]


def _batch(count: int, model: nn.Module, positions: int | None, has_one_prompt: bool) -> TokenBatch:
    lengths = torch.tensor([*islice(cycle(_LENGTHS), count)])[:, None].clamp(max=positions or max(_LENGTHS))
    indices = torch.arange(int(lengths.max()))
    mask = indices < lengths
    ids = random_tokens(model, mask.shape) * mask
    is_prompt = indices < (lengths * (1 + has_one_prompt) // 3).clamp(min=1)
    ids = ids[:1].where(is_prompt, ids) if has_one_prompt else ids
    labels = ids.masked_fill(~mask | is_prompt, NO_TARGET)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def gathers_kv_in_step(number: int) -> bool:
    return number % 2 == 1


def name_algorithm(gathers_kv: bool) -> str:
    return "all-gathered keys and values" if gathers_kv else "Ulysses"


def untrainable_refusal(model: nn.Module, failure: Exception) -> Refusal:
    if isinstance(failure, OptimizerFailure):
        return Refusal(
            f"The recipe's optimizer fails on a tiny copy of {type(model).__name__} in one process ({failure}). "
            "Mend it, or set optimizer.name=adamw to check the rest."
        )
    return Refusal(
        f"Stock transformers can't train a tiny copy of {type(model).__name__} "
        f"({type(failure).__name__}: {first_line(failure).rstrip('.')}), so there is nothing to check against."
    )


class Reference:
    """The stock tiny model in one process. Each row runs alone, since in some models padding changes a row."""

    def __init__(
        self,
        tiny: TinyModel,
        precision: str,
        replacements: Mapping[str, Factory],
        optimizer: OptimizerFactory,
        device: torch.device | str = "cpu",
    ) -> None:
        self._dtype, self._device, self._vision = PRECISIONS[precision], device, tiny.vision
        self.model = model = tiny.load_reference(self._dtype)
        names = {parameter: hf_name(name) for name, parameter in model.named_parameters()}
        joined = parameter_adapters(model)
        names |= {parameter: name for parameter, (name, _) in joined.items()}
        self._experts = dict(joined.values())
        present = dict(model.named_modules())
        self.modules = replace_modules(model, {name: new for name, new in replacements.items() if name in present}, 0)
        names_by_path = {path: names.get(own) or hf_name(path) for path, own in model.named_parameters()}
        moved = cast(model, self._dtype).to(device)
        parameters = {names_by_path[path]: parameter for path, parameter in moved.named_parameters()}
        self.parameters = self._stacked({name: parameter.detach() for name, parameter in parameters.items()})
        self._bias = ReferenceBias(moved, tiny.router_biases)
        self.parameters |= self._bias.tensors
        self.trained = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        roles = {names_by_path[path]: role for path, role in parameter_roles(moved).items() if path in names_by_path}
        self._optimizer = ReferenceOptimizer(optimizer, {name: self.parameters[name] for name in self.trained}, roles)

    def repeats_itself(self, batch: TokenBatch) -> bool:
        with torch.no_grad():
            return torch.equal(next(self._row_losses(batch)), next(self._row_losses(batch)))

    @torch.no_grad()
    def loss(self, batch: TokenBatch) -> float:
        return torch.cat(list(self._row_losses(batch))).mean().item()

    @torch.no_grad()
    def next_logits(self, ids: torch.Tensor, pictures: Tensors | None) -> torch.Tensor:
        """Run one row whole, so that neither a cache nor the model's own `generate` has to be trusted."""
        images = stock_image_inputs(self.model, self._vision, ids[None], pictures, self._dtype)
        with force_fp64(self._dtype):
            logits: torch.Tensor = self.model(input_ids=ids[None], use_cache=False, return_dict=True, **images).logits
        return logits[0, -1]

    def step(self, batch: TokenBatch) -> ReferenceStep:
        self.model.zero_grad()
        total = 0.0
        with self._bias.updating():
            for loss in self._row_losses(batch):
                total += loss.sum().item()
                with force_fp64(self._dtype):
                    loss.sum().backward()
        count = int((batch["labels"] != NO_TARGET).sum())
        gradients = {name: own.grad.div_(count).clone() for name, own in self.trained.items() if own.grad is not None}
        norm = nn.utils.clip_grad_norm_(self.trained.values(), CLIP).item()
        if not isfinite(total + norm):
            raise FloatingPointError("its loss or gradient isn't finite")
        clipped = self._stacked({name: own.grad for name, own in self.trained.items() if own.grad is not None})
        self._optimizer.step(clipped)
        weights = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}
        return ReferenceStep(total / count, norm, self._stacked(gradients), clipped, weights)

    def measure(self, batch: TokenBatch, loss_scale: float = 1.0, tokens: int = 0) -> Measurement:
        """Passes of up to `tokens`, or of one row, are added up in at least fp32, as the engine's are."""
        count, wide = int((batch["labels"] != NO_TARGET).sum()), at_least_fp32(self._dtype)
        losses, sums = [], {name: torch.zeros_like(own, dtype=wide) for name, own in self.trained.items()}
        for loss in self._row_losses(batch, only_at_targets=True, tokens=tokens):
            losses.append(loss.detach())
            with force_fp64(self._dtype):
                scaled = loss.sum() * (loss_scale / count)
                found = torch.autograd.grad(scaled, list(self.trained.values()), allow_unused=True)
            for total, gradient in zip(sums.values(), found, strict=True):
                total += 0 if gradient is None else gradient
        gradients = {name: total.div_(loss_scale).cpu() for name, total in sums.items()}
        return Measurement(torch.cat(losses).cpu().double(), self._stacked(gradients))

    def _stacked(self, tensors: Tensors) -> Tensors:
        """View peft's matrices for routed experts as the engine has them."""
        return {name: stack_experts(name, tensor, self._experts.get(name)) for name, tensor in tensors.items()}

    def _row_losses(self, batch: TokenBatch, only_at_targets: bool = False, tokens: int = 0) -> Iterator[torch.Tensor]:
        """Yield a loss for each target. With a real vocabulary, other tokens' logits would be most of the work."""
        can_pick = only_at_targets and "logits_to_keep" in inspect.signature(self.model.forward).parameters
        for passed, pictures in _forward_batches(batch, tokens):
            rows, indices, targets = (each.to(self._device) for each in passed)
            images = stock_image_inputs(self.model, self._vision, rows, pictures, self._dtype)
            inputs = {"input_ids": rows} | ({"logits_to_keep": indices} if can_pick else {}) | images
            with force_fp64(self._dtype):
                loss = self._token_losses(partial(_logits_at, indices, inputs), targets)
                if has_balancing_loss(self.model):
                    loss = loss + balancing_loss(self.model, rows, **images)
            yield loss

    def _token_losses(self, predict: Callable[[nn.Module], torch.Tensor], targets: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(predict(self.model), targets, reduction="none")


def _logits_at(indices: torch.Tensor, inputs: Mapping[str, Any], model: nn.Module) -> torch.Tensor:
    logits: torch.Tensor = model(**inputs, use_cache=False, return_dict=True).logits
    logits = (logits if logits.shape[1] == len(indices) else logits[:, indices]).flatten(0, 1)
    return logits.to(at_least_fp32(logits.dtype))


def _forward_batches(batch: TokenBatch, tokens: int) -> Iterator[tuple[Sequence[torch.Tensor], Tensors | None]]:
    """Yield rows, the positions that predict a target and the targets, and beside those a lone row's pictures.

    Rows of text and of one length share up to `tokens`. In a check's batches, their length tells where targets are.
    """
    lengths, images = row_lengths(batch), row_images(batch)
    for (length, _), alike in groupby(range(len(lengths)), key=lambda row: (lengths[row], id(images[row]))):
        for rows in torch.tensor([*alike]).split(max(1, tokens // length)):
            labels = batch["labels"][rows]
            indices = (labels[0, 1:] != NO_TARGET).nonzero()[:, 0]
            yield (batch["input_ids"][rows, :length], indices, labels[:, indices + 1].flatten()), images[rows[0]]


Regions = Iterator[tuple[ParamSpec, Region, torch.Tensor]]
"""Each item is a rank's values, with the region of the logical tensor that they cover."""


@dataclass(frozen=True)
class CheckSetup:
    """What rank 0 decides for all ranks."""

    tiny: TinyModel
    layout: Layout
    probe: ProbeResult
    precision: str
    has_dropout: bool
    batches: list[TokenBatch]
    device: DeviceType = "cpu"
    decoding: DecodeConfig | None = None
    """How the full model generates, if that is checked."""


def _resolve_tiny_model(config: EngineConfig, setup: CheckSetup, user_edits: Edits) -> Resolved:
    """Nothing is chosen or probed for the tiny model. It runs with the full model's layout, edits and probe result."""
    device = DeviceSpec(setup.device, setup.precision)
    resolver = Resolver(config.model_spec(), Workload(has_dropout=setup.has_dropout), device, collective=True)
    if (base := setup.tiny.quantized) and not base.checkpoint:
        resolver.source.quantization = base.quantization
    adapters, present = resolver.source.adapters, dict(resolver.hf_model.named_modules())
    plan = default_plan(resolver.hf_model, setup.layout, setup.device, adapters.layers if adapters else ())
    copy_edits(user_edits, plan)
    regions = [region for region in setup.probe.tensor.regions if region.scope[0] in present]
    set_tp_regions(plan, regions)
    result = replace(setup.probe, tensor=replace(setup.probe.tensor, regions=regions))
    return Resolved(resolver.source, device, setup.layout, plan, result, resolver.stats)


class EngineUnderTest(Engine):
    """An engine on the tiny model that shows each rank's own gradients and weights, replicas included."""

    def __init__(
        self, setup: CheckSetup, user_edits: Edits, optimizer: OptimizerFactory, steps: Sequence[ReferenceStep] = ()
    ) -> None:
        tiny = setup.tiny
        config = EngineConfig(
            model=(tiny.quantized and tiny.quantized.checkpoint) or tiny.model,
            optimizer=optimizer,
            clip=CLIP,
            lora={"adapter": tiny.adapter} if tiny.adapter else None,
            dropout=setup.has_dropout,
            freeze=tiny.frozen,
            images=tiny.vision is not None,
            train_vision=tiny.train_vision,
            moe_router_bias_update_rate=BIAS_UPDATE_RATE if tiny.router_biases else 0.0,
            trust_remote_code=isinstance(tiny.model, Path) and tiny.trust_remote_code,
            device=setup.device,
        )
        self._build(config, _resolve_tiny_model(config, setup, user_edits))
        if setup.decoding:
            decoding = replace(setup.decoding, rotary_threshold=rotary_threshold(self._generator.hf_model.config))
            self._generator = replace(self._generator, get_config=lambda has_images: decoding)
        self.modules, self.table, self.coordinate = self._model.modules, self._model.table, self._mesh.coordinate
        self.experts = [name for name, module in self.modules.items() if is_experts(module)]
        self._router_biases = tiny.router_biases
        self._recorded: dict[str, torch.Tensor] = {}
        self._given, self.is_learning = [step.clipped for step in steps], True
        assert self._optimizer is not None
        vars(self._optimizer)["step"] = partial(self._update, self._optimizer.step)

    @property
    def exchanges_attention(self) -> bool:
        return self._mesh.shape.size_of(CONTEXT_AXES) > 1 and self._model.config.context.exchanges_attention

    def set_gathers_kv(self, gathers_kv: bool | None) -> None:
        """Decide how context ranks run attention, or leave that to the costs."""
        if isinstance(sharder := self._model.root.token_sharder, ContextParallel):
            sharder.gathers_kv = gathers_kv

    def step(self, *args: Any, **kwargs: Any) -> Result:
        """A run picks attention's algorithm for each micro-batch, so the reference's steps take them in turn."""
        if self._given and self._optimizer:
            self.set_gathers_kv(gathers_kv_in_step(self._optimizer.updates))
        return super().step(*args, **kwargs)

    def weights(self) -> Regions:
        for spec, shards in local_shards(self.table, self.rank):
            if isinstance(get_tensor(self._model.root, spec.path), nn.Parameter) or spec.name in self._router_biases:
                own = local_tensor(self._model.root, spec)
                yield from ((spec, shard.region, own[shard.local.index]) for shard in shards)

    def gradients(self, result: Result) -> Regions:
        """Yield the gradients of the step with this result, as they were before clipping."""
        assert result.grad_norm is not None
        clipping = min(1.0, CLIP / (result.grad_norm + 1e-6))
        for spec, shards in local_shards(self.table, self.rank):
            if spec.name not in self._recorded:
                continue
            for shard in shards:
                yield spec, shard.region, self._recorded[spec.name][shard.local.index] / clipping

    def _update(self, update: Callable[..., None], factor: float, unused: set[str], *rest: Any) -> None:
        """Record the gradients, and update with the reference's if there are any.

        Many optimizers magnify rounding, such as all those that normalise a gradient that is 0 in theory.
        """
        assert self._optimizer is not None
        given = self._given[self._optimizer.updates] if self._given else None
        for spec, shards in local_shards(self.table, self.rank):
            if not spec.trains:
                continue
            if (grad := get_tensor(self._model.root, spec.path).grad) is None or spec.path in unused:
                self._recorded[spec.name] = torch.zeros_like(local_tensor(self._model.root, spec))
                continue
            self._recorded[spec.name] = (grad := to_local(grad)) * factor
            if given is None:
                continue
            for shard in shards:
                wanted = given[spec.name][shard.region.index] if spec.name in given else 0
                grad[shard.local.index] = wanted / _EXACT_FACTOR
        if self.is_learning:
            update(factor if given is None else _EXACT_FACTOR, unused, *rest)


@dataclass(frozen=True)
class TensorError:
    """A parameter's largest error on any rank, relative to the largest value of all parameters."""

    error: float
    how: str


def relative_error(got: float | None, expected: float) -> float:
    return abs(got / expected - 1) if got is not None and isfinite(got) else inf


def compare_tensors(regions: Regions, expected: Tensors, experts: Collection[str]) -> dict[str, TensorError]:
    """Return each parameter's error, the same on all ranks. What the reference lacks counts as zeros.

    Inside the modules named in `experts`, an error also says at which expert it is largest.
    """
    largest = max(own.abs().max().item() for own in expected.values() if own.numel())

    def compare(spec: ParamSpec, region: Region, got: torch.Tensor) -> TensorError:
        wanted = expected[spec.name][region.index] if spec.name in expected else 0 * got
        found = _tensor_error(got, wanted, largest)
        if got.ndim < 2 or not enclosing(spec.name, experts):
            return found
        worst = region.start[0] + int((got - wanted).abs().flatten(1).amax(1).argmax())
        return replace(found, how=f"{found.how}, with the largest error at expert {worst}")

    def on_rank() -> list[tuple[str, TensorError]]:
        return [(spec.name, compare(spec, region, got)) for spec, region, got in regions if region.numel]

    found = [pair for own in all_gather_call("check", on_rank) for pair in own]
    return dict(sorted(found, key=lambda pair: pair[1].error))


def compare_quantized(engine: EngineUnderTest, base: QuantizedBase) -> tuple[float, Difference | None]:
    """Hold each rank's dequantized shards against the weights that stock bitsandbytes has rounded whole."""
    if missed := [
        name for name in base.quantization.weights if name in engine.table and not engine.table[name].quantized
    ]:
        return inf, Difference(f"its {leaf(missed[0])} isn't held quantized", parent(missed[0]))
    held = ((spec, region, values.cpu()) for spec, region, values in engine.weights() if spec.quantized)
    found = compare_tensors(held, load_file(base.values), engine.experts)
    name = next((name for name in engine.table if name in found and found[name].error > TOLERANCES["fp64"]), None)
    if name is None:
        return max_error(found), None
    what = f"its quantized {leaf(name)} {found[name].how}, against what bitsandbytes makes of the whole tensor"
    return max_error(found), Difference(what, parent(name))


def max_error(found: dict[str, TensorError]) -> float:
    return max((each.error for each in found.values()), default=inf)


def _tensor_error(got: torch.Tensor, expected: torch.Tensor, largest: float) -> TensorError:
    if not got.isfinite().all():
        return TensorError(inf, "isn't finite")
    error = (got - expected).abs().max().item() / largest
    factor = ((got * expected).sum() / expected.square().sum()).nan_to_num().item()
    is_scaled = (got - factor * expected).abs().max().item() <= 1e-4 * error * largest
    return TensorError(error, f"is {factor:.4g} times the reference's" if is_scaled else f"is off by {error:.1e}")

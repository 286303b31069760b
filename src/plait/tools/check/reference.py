"""The stock twin, trained in one process with each row alone: some models let padding or neighbours change a row."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import cycle, groupby, islice
from math import isfinite

import torch
from torch import nn

from plait import seeds
from plait.data.batch import NO_TARGET
from plait.engine.choose import PRECISIONS
from plait.engine.update import OptimizerFactory
from plait.errors import Refusal, first_line
from plait.kernels.fp64 import at_least_fp32, force_fp64
from plait.layout import Layout
from plait.models.routers import balancing_loss, has_balancing_loss
from plait.models.twin import random_tokens
from plait.parallel.replace import replace_modules
from plait.plan.edits import Factory
from plait.tools.check.toy import TinyModel, cast, stock_name
from plait.training.optimizer import make_optimizer
from plait.training.recipe import OptimizerSection

TokenBatch = dict[str, torch.Tensor]
Tensors = dict[str, torch.Tensor]

_LENGTHS = (27, 4, 14, 9, 9, 21, 3)
CLIP = 0.01
"""So low that it bites."""


@dataclass(frozen=True)
class ReferenceStep:
    loss: float
    norm: float
    gradients: Tensors
    """Before clipping."""
    weights: Tensors
    """After the update."""


@dataclass(frozen=True)
class Measurement:
    losses: torch.Tensor
    """One for each target."""
    gradients: Tensors
    """Of their mean."""

    @property
    def is_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in (self.losses, *self.gradients.values()))


def make_batches(layout: Layout, twin: nn.Module, positions: int | None) -> list[TokenBatch]:
    """One with several micro-batches for each rank, and one that leaves some ranks idle."""
    with seeds.keyed("check"):
        return [_batch(count, twin, positions) for count in (3 + 2 * layout.data_ranks * layout.pipeline, 3)]


def _batch(count: int, twin: nn.Module, positions: int | None) -> TokenBatch:
    lengths = torch.tensor([*islice(cycle(_LENGTHS), count)])[:, None].clamp(max=positions or max(_LENGTHS))
    places = torch.arange(int(lengths.max()))
    mask = places < lengths
    ids = random_tokens(twin, mask.shape) * mask
    labels = ids.masked_fill(~mask | (places < (lengths // 3).clamp(min=1)), NO_TARGET)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def untrainable(model: nn.Module, failure: Exception) -> Refusal:
    return Refusal(
        f"Stock transformers can't train a toy of {type(model).__name__} "
        f"({type(failure).__name__}: {first_line(failure).rstrip('.')}), so there is nothing to check against."
    )


def make_check_optimizer(settings: OptimizerSection) -> OptimizerFactory:
    """The recipe's, with steps that show, and an eps that doesn't blow rounding up into one."""
    return partial(make_optimizer, settings.model_copy(update={"lr": 0.05, "eps": 1e-4, "weight_decay": 0.1}))


class Reference:
    def __init__(
        self,
        toy: TinyModel,
        precision: str,
        replacements: Mapping[str, Factory],
        optimizer: OptimizerFactory,
        device: torch.device | str = "cpu",
    ) -> None:
        self._dtype, self._device = PRECISIONS[precision], device
        self.model = model = toy.stock(self._dtype)
        names = {parameter: stock_name(name) for name, parameter in model.named_parameters()}
        present = dict(model.named_modules())
        self.modules = replace_modules(model, {name: new for name, new in replacements.items() if name in present}, 0)
        names_by_path = {path: names.get(own) or stock_name(path) for path, own in model.named_parameters()}
        moved = cast(model, self._dtype).to(device)
        self.parameters = {names_by_path[path]: parameter for path, parameter in moved.named_parameters()}
        self._trained = {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}
        self._optimizer = optimizer(list(self._trained.items()))

    def repeats_itself(self, batch: TokenBatch) -> bool:
        with torch.no_grad():
            return torch.equal(next(self._row_losses(batch)), next(self._row_losses(batch)))

    def step(self, batch: TokenBatch) -> ReferenceStep:
        self._optimizer.zero_grad()
        total = 0.0
        for loss in self._row_losses(batch):
            total += loss.sum().item()
            with force_fp64(self._dtype):
                loss.sum().backward()
        count = int((batch["labels"] != NO_TARGET).sum())
        gradients = {name: own.grad.div_(count).clone() for name, own in self._trained.items() if own.grad is not None}
        norm = nn.utils.clip_grad_norm_(self._trained.values(), CLIP).item()
        if not isfinite(total + norm):
            raise FloatingPointError("its loss or gradient isn't finite")
        self._optimizer.step()
        weights = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}
        return ReferenceStep(total / count, norm, gradients, weights)

    def measure(self, batch: TokenBatch, loss_scale: float = 1.0, tokens: int = 0) -> Measurement:
        """Passes of up to `tokens`, or of one row, are added up in at least fp32, as the engine's are."""
        count, wide = int((batch["labels"] != NO_TARGET).sum()), at_least_fp32(self._dtype)
        losses, sums = [], {name: torch.zeros_like(own, dtype=wide) for name, own in self._trained.items()}
        for loss in self._row_losses(batch, only_at_targets=True, tokens=tokens):
            losses.append(loss.detach())
            with force_fp64(self._dtype):
                scaled = loss.sum() * (loss_scale / count)
                found = torch.autograd.grad(scaled, list(self._trained.values()), allow_unused=True)
            for total, gradient in zip(sums.values(), found, strict=True):
                total += 0 if gradient is None else gradient
        gradients = {name: total.div_(loss_scale).cpu() for name, total in sums.items()}
        return Measurement(torch.cat(losses).cpu().double(), gradients)

    def _row_losses(self, batch: TokenBatch, only_at_targets: bool = False, tokens: int = 0) -> Iterator[torch.Tensor]:
        """One for each target. With a real vocabulary, the logits of other tokens would be most of the work."""
        can_pick = only_at_targets and "logits_to_keep" in inspect.signature(self.model.forward).parameters
        for passed in _passes(batch, tokens):
            rows, places, targets = (each.to(self._device) for each in passed)
            with force_fp64(self._dtype):
                picking = {"logits_to_keep": places} if can_pick else {}
                logits = self.model(input_ids=rows, use_cache=False, return_dict=True, **picking).logits
                logits = (logits if logits.shape[1] == len(places) else logits[:, places]).flatten(0, 1)
                loss = nn.functional.cross_entropy(logits.to(at_least_fp32(logits.dtype)), targets, reduction="none")
                if has_balancing_loss(self.model):
                    loss = loss + balancing_loss(self.model, rows)
            yield loss


def _passes(batch: TokenBatch, tokens: int) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Rows, the places that predict a target, and the targets. Neighbours of one length share up to `tokens`.

    In a check's batches, a row's length tells where its targets are.
    """
    lengths = batch["attention_mask"].sum(1).tolist()
    for length, alike in groupby(range(len(lengths)), key=lengths.__getitem__):
        for rows in torch.tensor([*alike]).split(max(1, tokens // length)):
            labels = batch["labels"][rows]
            places = (labels[0, 1:] != NO_TARGET).nonzero()[:, 0]
            yield batch["input_ids"][rows, :length], places, labels[:, places + 1].flatten()

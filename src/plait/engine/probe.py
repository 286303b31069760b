"""Finding the fastest way to run a model that gives the stock numbers, by trying each way on its twin."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from plait import compat, seeds
from plait.data.batch import NO_TARGET, Batch, Limits
from plait.data.micro_batch import lay_out
from plait.data.packing import Arrangement, Packing
from plait.engine.output import Output, cross_entropy
from plait.engine.root import Root
from plait.errors import Refusal, first_line
from plait.kernels.attention import BY_ROW
from plait.kernels.fp64 import exactly
from plait.models.positions import position_limit, rotary_threshold
from plait.models.tree import candidate_bodies, vocabulary_size
from plait.models.twin import make_twin, quiet
from plait.parallel.recompute import recompute_modules, take_over_checkpointing
from plait.parallel.replace import replace_modules
from plait.plan.plan import Plan, recomputed, replacements

_ROW_LENGTHS = (19, 16, 8, 8, 2, 13, 4)
"""Even in short lanes the two of 8 share one, so that a row longer than the twin's windows starts mid-lane."""
_ALONE = 2
"""The last rows run alone: without neighbours or padding transformers may skip the mask, which is another path."""
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4}
_WAYS = [
    (BY_ROW, Arrangement.PACKED),
    ("sdpa", Arrangement.SHORT_LANES),
    ("eager", Arrangement.SHORT_LANES),
    ("sdpa", Arrangement.ONE_PER_LANE),
    ("eager", Arrangement.ONE_PER_LANE),
]


@dataclass(frozen=True)
class Findings:
    """How a model is run. The defaults are the stock path, which needs no probe."""

    attention: str = "eager"
    arrangement: Arrangement = Arrangement.ALONE
    body: str | None = None
    positions: int | None = None
    remarks: list[str] = field(default_factory=list)
    """The fast paths that are off, and why."""


def probe(model: Any, plan: Plan) -> Findings:
    """`model` is stock and may be on the meta device."""
    by_user = replacements(plan, by_user=True)
    examples = {factory: name for name, factory in reversed(by_user.items())}
    twin = make_twin(model, needs=list(examples.values()))
    stock = Findings(positions=position_limit(model, twin))
    try:
        with quiet(), seeds.keyed("probe"), torch.enable_grad():
            trial = _Trial(_edited_like(model, twin, plan))
    except _Unprobed as reason:
        remark = f"No fast path is on, and rows run {stock.arrangement.value}: {reason}."
        return replace(stock, remarks=[remark])
    with quiet(), seeds.keyed("probe"), torch.enable_grad():
        found = _fastest(trial, stock)
        if recomputed(plan):
            _check_recompute(trial, found, plan)
    return found


class _Unprobed(Exception):
    pass


def _edited_like(model: Any, twin: Any | None, plan: Plan) -> Any:
    if twin is None:
        raise _Unprobed("the model can't be shrunk to a toy to try them on")
    known = {type(module) for module in twin.modules()}
    for name, module in model.named_modules():
        if type(module) not in known or compat.has_hooks(module) or "forward" in vars(module):
            raise _Unprobed(f"{name or 'the model'} isn't as the config builds it (a plan's replace can be probed)")
    take_over_checkpointing(twin)
    present = dict(twin.named_modules())
    try:
        replace_modules(twin, {name: new for name, new in replacements(plan).items() if name in present}, seed=0)
    except Exception as error:
        raise _Unprobed(f"the plan's replacements fail on a shrunken model ({first_line(error)})") from error
    return twin.eval()


def _fastest(trial: "_Trial", stock: Findings) -> Findings:
    body = next((body for body in candidate_bodies(trial.twin) if trial.agrees(replace(stock, body=body))), None)
    found = replace(stock, body=body, remarks=[])
    ways = (replace(found, attention=attention, arrangement=arrangement) for attention, arrangement in _WAYS)
    found = next(filter(trial.agrees, ways), found)
    if body is None:
        found.remarks.append("The head can't be run in chunks on this model, so whole logits are computed.")
    if found.arrangement in (Arrangement.ONE_PER_LANE, Arrangement.ALONE):
        found.remarks.append(f"Packing changes this model's numbers, so rows run {found.arrangement.value}.")
    return found


def _check_recompute(trial: "_Trial", found: Findings, plan: Plan) -> None:
    present = dict(trial.twin.named_modules())
    # The twin has fewer blocks, so each stands for all of its class.
    kinds = {type(present[name]) for name in recomputed(plan) if name in present}
    recompute_modules([module for module in present.values() if type(module) in kinds], trial.dtype)
    if not trial.agrees(found):
        raise Refusal(
            "Recompute would change this model's gradients: its blocks alter state that they share. "
            "Set layout.recompute=0."
        )


class _Trial:
    """The twin's loss and gradients with each row alone under eager attention, to hold other ways against."""

    def __init__(self, twin: Any) -> None:
        ids = torch.randint(3, vocabulary_size(twin) - 1, (len(_ROW_LENGTHS), max(_ROW_LENGTHS)))
        mask = torch.arange(ids.shape[1]) < torch.tensor(_ROW_LENGTHS)[:, None]
        self._rows = [row[:length] for row, length in zip(ids, _ROW_LENGTHS, strict=True)]
        given = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, NO_TARGET)}
        self._batch = Batch(given, Limits(vocabulary_size(twin)))
        for self.dtype in _TOLERANCES:
            self.twin = copy.deepcopy(twin).to(self.dtype)
            try:
                self._expected = self._measure(self._run_stock)
                return
            except Exception as error:
                failure = error
        raise _Unprobed(f"a shrunken model fails to run ({first_line(failure)})")

    def agrees(self, way: Findings) -> bool:
        compat.set_attention(self.twin, way.attention)
        try:
            measured = self._measure(lambda: self._run(way))
        except Exception:  # a way that crashes is as wrong as one that differs
            return False
        return all(
            bool((got - expected).abs().max() <= _TOLERANCES[self.dtype] * expected.abs().max())
            for got, expected in zip(measured, self._expected, strict=True)
        )

    def _measure(self, run: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        trained = [parameter for parameter in self.twin.parameters() if parameter.is_floating_point()]
        for parameter in trained:
            parameter.requires_grad_()
        loss = run()
        gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
        return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    def _run_stock(self) -> torch.Tensor:
        with exactly(self.dtype):
            logits = [
                self.twin(input_ids=row[None], use_cache=False, return_dict=True).logits[0, :-1] for row in self._rows
            ]
            targets = [row[1:] for row in self._rows]
            return nn.functional.cross_entropy(torch.cat(logits), torch.cat(targets), reduction="sum")

    def _run(self, way: Findings) -> torch.Tensor:
        def work(output: Output) -> torch.Tensor:
            return cross_entropy(output, scale=1.0)[0]

        root = Root(self.twin, {}, way.body, self.dtype)
        packing = Packing(way.arrangement, budget=1024, alone_beyond=rotary_threshold(self.twin.config))
        rows = sorted(packing.shares(self._batch, 1)[0], key=lambda bundle: bundle.indices)
        bundles = packing.fill(rows[:-_ALONE]) + rows[-_ALONE:]
        micro_batches = [lay_out(self._batch, bundle, packing, torch.device("cpu")) for bundle in bundles]
        return torch.stack([root(micro, work) for micro in micro_batches]).sum()

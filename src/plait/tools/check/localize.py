"""Tracing every module's inputs and outputs, to find where the ranks' numbers begin to differ from the reference's.

Packing and sharding move numbers about, but in fp64 each number is its own fingerprint. So a point agrees if every
number of the reference is found on some rank, or in a sum over tensor ranks, wherever it lies.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from plait import compat
from plait.distributed.comm import with_adjoint
from plait.distributed.mesh import CONTEXT_AXES, ByAxis
from plait.names import enclosing, parent
from plait.tools.check.verdict import Difference, Direction


class TracePoint(NamedTuple):
    module: str
    side: str
    """It is `input` or `output`."""
    direction: Direction


class Trace:
    """It records the first float tensor on either side of each call. The hooks stay, so the model can't be reused."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.values: dict[TracePoint, dict[int, torch.Tensor]] = defaultdict(dict)
        """The inner keys are the numbers of the calls."""
        self.order: dict[str, None] = {}
        for name, module in modules.items():
            if name:
                # Outermost, so that a module's syncs count as its own work.
                module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True, prepend=True)
                module.register_forward_hook(partial(self._leave, name))

    def _enter(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> Any:
        self.order.setdefault(name)
        # A wrapper passes its language model a mask first, which only the reference has as a tensor.
        masks = {key: kwargs[key] for key in kwargs.keys() & {"attention_mask"}}
        others = {key: own for key, own in kwargs.items() if key not in masks}
        args, others = self._tapped((args, others), TracePoint(name, "input", "forward"))
        return args, others | masks

    def _leave(self, name: str, _: nn.Module, args: Any, output: Any) -> Any:
        return self._tapped(output, TracePoint(name, "output", "forward"))

    def _tapped(self, value: Any, point: TracePoint) -> Any:
        first = next((tensor for tensor in compat.tensors_in(value) if tensor.is_floating_point()), None)
        if first is None:
            return value
        call = len(self.values[point])
        self.values[point][call] = first.detach().clone()

        def record(grads: torch.Tensor) -> torch.Tensor:
            self.values[point._replace(direction="backward")][call] = grads.detach().clone()
            return grads

        # A hook on the tensor would see the gradients of all its users together.
        tap = partial(with_adjoint, forward=lambda tensor: tensor, backward=record)
        return compat.with_copies(value, lambda tensor: tensor is first and tensor.requires_grad, tap)


Values = Mapping[TracePoint, Mapping[int, torch.Tensor]]


def summed_over_context(ranks: Sequence[tuple[ByAxis, Values]]) -> list[tuple[ByAxis, Values]]:
    """Return a made-up rank with the sums of each context group. On whole rows, each rank has a term of a gradient."""
    groups: dict[ByAxis, list[Values]] = {}
    for coordinate, values in ranks:
        groups.setdefault(coordinate.replace(**dict.fromkeys(CONTEXT_AXES, -1)), []).append(values)
    return [
        (coordinate, {point: _sum_by_call(group, point) for point in group[0]})
        for coordinate, group in groups.items()
        if group[1:]
    ]


def _sum_by_call(group: Sequence[Values], point: TracePoint) -> dict[int, torch.Tensor]:
    sums = {}
    for call, tensor in group[0].get(point, {}).items():
        terms = [rank[point][call] for rank in group[1:] if call in rank.get(point, {})]
        if terms and all(term.shape == tensor.shape for term in terms):
            sums[call] = sum(terms, tensor)
    return sums


class Match(Enum):
    UNSEEN, SAME, AS_A_SUM, DIFFERENT = range(4)


@dataclass(frozen=True)
class Localizer:
    reference: Trace
    groups: Sequence[Sequence[Values]]
    """The ranks' traces, grouped by tensor-parallel group."""
    direction: Direction
    synced: Sequence[str]
    """The modules around which the plan adds terms up in this direction."""
    tolerance: float

    def difference(self, module: str = "") -> Difference | None:
        """Search from the top down, since what differs inside a module and is right again after it was no fault."""
        start, end = ("input", "output") if self.direction == "forward" else ("output", "input")
        unsummed = None
        for child in self._children.get(module, []):
            if self._match(child, start) is Match.DIFFERENT:
                return self._blame(module, unsummed, child)
            after = self._match(child, end)
            if after in (Match.DIFFERENT, Match.UNSEEN) and (found := self.difference(child)):
                return found
            if after is Match.AS_A_SUM and not enclosing(child, self.synced):
                unsummed = unsummed or child
        return self._blame(module, unsummed) if self._match(module, end) is Match.DIFFERENT else None

    def _blame(self, module: str, unsummed: str | None, child: str | None = None) -> Difference:
        is_forward = self.direction == "forward"
        result = "its output" if is_forward else "its input's gradient"
        if unsummed:
            what = f"each tensor rank has one term of {result}, and no sync adds them up"
        elif child:
            what = f"what it gives {child} differs" if is_forward else f"the gradient that reaches {child} differs"
        else:
            what = f"{result} differs, although {'its input' if is_forward else 'that of its output'} agrees"
        return Difference(what, unsummed or module or child, self.direction)

    @cached_property
    def _children(self) -> dict[str, list[str]]:
        """The modules that each one calls, in the order of this direction. Lists of modules are never called."""
        children: dict[str, list[str]] = {}
        for name in self.reference.order if self.direction == "forward" else reversed(self.reference.order):
            above = parent(name)
            while above and above not in self.reference.order:
                above = parent(above)
            children.setdefault(above, []).append(name)
        return children

    def _match(self, module: str, side: str) -> Match:
        point = TracePoint(module, side, self.direction)
        wanted = self._wanted(point)
        own = [tensor for group in self.groups for rank in group for tensor in rank.get(point, {}).values()]
        if not (wanted and own):
            return Match.UNSEEN
        if self._contains(own, wanted):
            return Match.SAME
        return Match.AS_A_SUM if self._contains([*self._sums(point)], wanted) else Match.DIFFERENT

    def _wanted(self, point: TracePoint) -> list[torch.Tensor]:
        """Return the reference's values, except at tokens that no loss depends on, where the head doesn't run."""
        values, grads = (self.reference.values.get(own, {}) for own in (point, point._replace(direction="backward")))
        kept = [own[grads[call].ne(0).any(-1)] if call in grads and own.ndim else own for call, own in values.items()]
        return [tensor for tensor in kept if tensor.numel()]

    def _sums(self, point: TracePoint) -> Iterable[torch.Tensor]:
        return (total for group in self.groups for total in _sum_by_call(group, point).values())

    def _contains(self, own: list[torch.Tensor], wanted: list[torch.Tensor]) -> bool:
        if not own:
            return False
        if len({tensor.shape[-1:] for tensor in own + wanted}) == 1 and own[0].ndim:
            # Where features aren't split their order counts too.
            weights = torch.arange(1, 1 + own[0].shape[-1], dtype=torch.float64).sin()
            own, wanted = ([tensor.double() @ weights for tensor in each] for each in (own, wanted))
        found, sought = (torch.cat([tensor.double().flatten() for tensor in each]) for each in (own, wanted))
        found, sought = found[found.isfinite()].sort().values, sought[sought.isfinite()]
        if not (len(found) and len(sought)):
            return not len(sought)
        above = torch.searchsorted(found, sought).clamp(max=len(found) - 1)
        distances = torch.minimum((found[above] - sought).abs(), (found[(above - 1).clamp(min=0)] - sought).abs())
        return bool(distances.max() <= self.tolerance * sought.abs().max())

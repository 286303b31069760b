"""The plan language: select modules by glob, and say what is done to them."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from types import UnionType
from typing import Any, TypeVar, get_args

from torch import nn

from plait.errors import Refusal, nearest
from plait.names import block_glob, is_inside, select
from plait.plan.edits import (
    Edit,
    Edits,
    Factory,
    Fuse,
    Recompute,
    Replace,
    Split,
    SplitPoint,
    Sync,
    TPRegion,
    Whole,
    conflict_key,
)

E = TypeVar("E", bound=Edit)


@dataclass(repr=False)
class Plan:
    """What is done to each module of one model. It is plain data, and prints as a table.

    `plan[glob]` selects modules by their names in the Hugging Face model. `*` stands for one part of a dotted name,
    and `**`, or a `*` at the start, for any number of parts. The order of edits doesn't matter: yours win over the
    built-in ones, and two of yours that disagree are refused.
    """

    _modules: list[str]
    config: Any
    """A copy of the model's config, to read head counts from."""
    _user_edits: dict[tuple[str, Hashable], Edit] = field(default_factory=dict)
    _defaults: dict[tuple[str, Hashable], Edit] = field(default_factory=dict)
    _regions: list[TPRegion] = field(default_factory=list)

    def __getitem__(self, glob: str) -> "Selection":
        if not isinstance(glob, str):
            raise Refusal(f"plan[{glob!r}] takes one glob of module names, such as plan['*.mlp'].")
        names = select(self._modules, glob)
        if not names:
            raise Refusal(
                f"The plan selects {glob!r}, which matches no module. "
                f"The nearest names are {nearest(glob, self._modules, most=3)}."
            )
        return Selection(self, names)

    def __repr__(self) -> str:
        descriptions: dict[str, list[str]] = {}
        for name, edit in edits(self):
            descriptions.setdefault(name, []).extend([] if edit == Recompute(False) else [str(edit)])
        alike: dict[str, dict[str, str]] = {}
        for name in self._modules:
            alike.setdefault(block_glob(name), {})[name] = ", ".join(descriptions.get(name, ()))
        rows = {"module": "edits"}
        for glob, own in alike.items():
            rows |= {glob: next(iter(own.values()))} if len(set(own.values())) == 1 else own
        width = max(len(name) for name, text in rows.items() if text)
        return "\n".join(f"{name:{width}}  {text}" for name, text in rows.items() if text)


@dataclass(frozen=True)
class Selection:
    """Some modules of a plan. Every edit returns the selection, so edits can be chained."""

    _plan: Plan = field(repr=False)
    names: list[str]

    def recompute(self, on: bool = True) -> "Selection":
        """Checkpoint these modules' activations: save only their inputs, and compute the rest again in backward."""
        return self._add(Recompute(bool(on)))

    def replace(self, factory: Factory) -> "Selection":
        """Put `factory(old)` in each module's place. `old` has shapes but no values yet."""
        if isinstance(factory, nn.Module) or not callable(factory):
            raise Refusal("replace takes a function from the old module to the new: lambda old: New(old).")
        return self._add(Replace(factory))

    def split(
        self,
        tensor: str,
        dim: int,
        *,
        parts: int = 1,
        interleaved: bool = False,
        heads: int | Sequence[int] | None = None,
        queries: int | None = None,
    ) -> "Selection":
        """Give each tensor rank a share of one dimension of a parameter, a buffer or an argument of `forward`.

        A linear layer that is split along its outputs is column-parallel, and along its inputs row-parallel.

        Args:
            parts: the dimension holds this many equal parts, such as gate and up, and each is split alike.
            interleaved: the parts take turns, number by number or head by head, and don't follow each other.
            heads: split only between heads, of which each part has this many. A sequence gives each part its count.
            queries: for key and value heads, the number of query heads that share them.
        """
        if not isinstance(tensor, str) or type(dim) is not int or dim < 0:
            raise Refusal("split takes a parameter's name and a dimension from 0, such as split('weight', dim=0).")
        counts = () if heads is None else tuple(heads) if isinstance(heads, Sequence) else (heads,)
        if any(type(count) is not int or count < 1 for count in (parts, *counts, 1 if queries is None else queries)):
            raise Refusal(f"split takes whole numbers from 1, not parts={parts!r}, heads={heads!r}, queries={queries}.")
        if not counts:
            if queries:
                raise Refusal("split has queries= without heads=. Give the number of key/value heads too.")
            return self._add(Split(tensor, dim, parts, interleaved and parts > 1))
        if counts[1:] and (interleaved or parts not in (1, len(counts))):
            raise Refusal(f"split has heads={counts}, which gives the parts in their order. Leave the rest out.")
        counts = counts if counts[1:] or interleaved else counts * parts
        queries = queries or max(counts)
        if any(queries % count for count in counts):
            raise Refusal(f"split has heads={heads}, which {queries} query heads can't share evenly.")
        return self._add(Split(tensor, dim, heads=counts, queries=queries))

    def sync(self, what: str, direction: str) -> "Selection":
        """All-reduce the `"input"` or `"output"` over tensor ranks: `"forward"` its value, `"backward"` its gradient.

        `sync("input", "backward")` is Megatron's copy to the TP region, and `sync("output", "forward")` its reduce.
        `what` may also name a parameter that all ranks hold, and that each uses for its own share of the work.
        `sync("statistics", "both")` marks a module that averages over split features, as 2D and 3D's norms do.
        """
        edit = Sync(what, direction)
        if what == "statistics":
            directions = ["both"]
        else:
            directions = ["backward"] if edit.is_of_parameter else ["backward", "forward"]
        if not isinstance(what, str) or direction not in directions:
            raise Refusal(
                f"sync({what!r}, {direction!r}) takes 'input' or 'output' with 'forward' or 'backward', "
                "a parameter's name with 'backward', or 'statistics' with 'both'."
            )
        return self._add(edit)

    def whole(self) -> "Selection":
        """Keep these modules unsplit, and with them whatever the built-in plan splits together with them."""
        return self._add(Whole())

    def fuse(self, *members: str) -> "Selection":
        """Join modules inside these: projections of one input, or a projection and the activation after it."""
        if not all(isinstance(member, str) for member in members) or not 2 <= len(members) == len(set(members)):
            raise Refusal("fuse takes the names of two or more inner modules, such as fuse('q_proj', 'k_proj').")
        known = set(self._plan._modules)
        for name in (f"{name}.{member}" for name in self.names for member in members):
            if name not in known:
                raise Refusal(
                    f"The plan fuses {name}, which is no module. The nearest names are {nearest(name, known, most=3)}."
                )
        return self._add(Fuse(members))

    def cut(self) -> "Selection":
        """Begin a pipeline stage at each of these blocks, or at the head. This drops all built-in cuts."""
        plan = self._plan
        plan._defaults = {key: edit for key, edit in plan._defaults.items() if not isinstance(edit, SplitPoint)}
        return self._add(SplitPoint())

    def _add(self, edit: Edit) -> "Selection":
        for name in self.names:
            if (earlier := self._plan._user_edits.get((name, conflict_key(edit)), edit)) != edit:
                remedy = "Make one function of the two" if isinstance(edit, Replace) else "Select it for only one"
                raise Refusal(f"The plan edits {name} twice, with {earlier} and with {edit}. {remedy}.")
        self._plan._user_edits |= {(name, conflict_key(edit)): edit for name in self.names}
        return self


# The engine's side of a plan. These are functions, so that they don't become part of its public surface.


def seal_defaults(plan: Plan) -> None:
    """Make the edits so far the built-in ones."""
    plan._defaults, plan._user_edits = plan._user_edits, {}


def filter_user_edits(plan: Plan, kinds: type | UnionType) -> Plan:
    """Return a copy of the plan that keeps only these kinds of the user's edits."""
    return replace(plan, _user_edits={key: edit for key, edit in plan._user_edits.items() if isinstance(edit, kinds)})


def copy_edits(user_edits: Edits, plan: Plan) -> None:
    """Repeat a user's edits in the plan of the tiny model, which has only some of the modules."""
    for name, edit in user_edits:
        if name not in plan._modules:
            continue
        if isinstance(edit, SplitPoint):
            plan[name].cut()
        else:
            plan[name]._add(edit)


def set_tp_regions(plan: Plan, regions: Iterable[TPRegion]) -> None:
    """Set the built-in splits and syncs. Each region applies unless the user has edits of their own in it."""
    plan._regions = list(regions)


def unedited_regions(plan: Plan, regions: Iterable[TPRegion]) -> list[TPRegion]:
    """Return the regions in which the user has neither split nor synced anything, nor kept anything whole."""
    taken = {name for (name, _), edit in plan._user_edits.items() if isinstance(edit, Split | Sync | Whole)}
    return [
        region
        for region in regions
        if not any(is_inside(name, scope) or is_inside(scope, name) for name in taken for scope in region.scope)
    ]


def edits(plan: Plan, by_user: bool = False) -> list[tuple[str, Edit]]:
    """Return all edits, or only the user's, in an order that doesn't depend on the one in which they were made."""
    found = [
        (name, edit) for (name, _), edit in (plan._user_edits if by_user else plan._defaults | plan._user_edits).items()
    ]
    if not by_user:
        found += [pair for region in unedited_regions(plan, plan._regions) for pair in region.edits]
    order = {name: index for index, name in enumerate(plan._modules)}
    return sorted(found, key=lambda pair: (order[pair[0]], get_args(Edit).index(type(pair[1])), str(pair[1])))


def of_kind(pairs: Iterable[tuple[str, Edit]], kind: type[E]) -> list[tuple[str, E]]:
    return [(name, edit) for name, edit in pairs if isinstance(edit, kind)]


def replacements(plan: Plan) -> dict[str, Factory]:
    return {name: edit.factory for name, edit in of_kind(edits(plan), Replace)}


def split_points(plan: Plan) -> list[str]:
    return [name for name, _ in of_kind(edits(plan), SplitPoint)]


def recomputed(plan: Plan) -> list[str]:
    return [name for name, edit in of_kind(edits(plan), Recompute) if edit.on]

"""The plan language: select modules by glob, and say what is done to them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import nn

from plait.errors import Refusal, nearest

Factory = Callable[[nn.Module], nn.Module]


@dataclass
class Edits:
    """All that is done to one module."""

    replace: Factory | None = None
    recompute: bool = False

    def __str__(self) -> str:
        words = [f"replace({getattr(self.replace, '__name__', self.replace)})"] if self.replace else []
        return ", ".join([*words, *["recompute"] * self.recompute])


@dataclass(repr=False)
class Plan:
    """What is done to each module of one model. It is plain data, and prints as a table.

    `plan[glob]` selects modules by their stock names; `*` stands for one part of a dotted name; `**`, or a `*`
    at the start, for any number of parts. The order of edits doesn't matter.
    """

    _modules: list[str]
    _edits: dict[str, Edits] = field(default_factory=dict)
    _defaults: set[Factory] = field(default_factory=set)
    """Replacements of the built-in plan, which give way to a user's."""

    def __getitem__(self, glob: str) -> "Selection":
        names = [name for name in self._modules if matches(name, glob)]
        if not names:
            raise Refusal(
                f"The plan selects {glob!r}, which matches no module. "
                f"The nearest names are {nearest(glob, self._modules, most=3)}."
            )
        return Selection(self, names)

    def __repr__(self) -> str:
        rows = [(name, str(self._edits[name])) for name in self._modules if str(self._edits.get(name, ""))]
        width = max(len(name) for name, _ in [("module", ""), *rows])
        return "\n".join(f"{name:{width}}  {edits}" for name, edits in [("module", "edits"), *rows])


@dataclass(frozen=True)
class Selection:
    """Some modules of a plan. Every edit returns the selection, so edits can be chained."""

    _plan: Plan = field(repr=False)
    names: list[str]

    def recompute(self, on: bool = True) -> "Selection":
        """Keep only these modules' inputs in forward, and compute the rest again in backward."""
        for _, edits in self._each():
            edits.recompute = on
        return self

    def replace(self, factory: Factory) -> "Selection":
        """Put `factory(old)` in each module's place. `old` has shapes but no values yet."""
        if isinstance(factory, nn.Module) or not callable(factory):
            raise Refusal("replace takes a function from the old module to the new: lambda old: New(old).")
        for name, edits in self._each():
            if edits.replace not in (None, factory, *self._plan._defaults):
                raise Refusal(f"The plan replaces {name} twice. Make one function of the two replacements.")
            edits.replace = factory
        return self

    def _each(self) -> Iterable[tuple[str, Edits]]:
        return [(name, self._plan._edits.setdefault(name, Edits())) for name in self.names]


def seal_defaults(plan: Plan) -> None:
    plan._defaults = {edits.replace for edits in plan._edits.values() if edits.replace}


def replacements(plan: Plan, by_user: bool = False) -> dict[str, Factory]:
    return {
        name: edits.replace
        for name, edits in plan._edits.items()
        if edits.replace and not (by_user and edits.replace in plan._defaults)
    }


def recomputed(plan: Plan) -> list[str]:
    return [name for name, edits in plan._edits.items() if edits.recompute]


def matches(name: str, glob: str) -> bool:
    globs = glob.split(".")
    return _match(name.split("."), ["**", *globs] if globs[0] == "*" else globs)


def _match(parts: list[str], globs: list[str]) -> bool:
    if not globs:
        return not parts
    if globs[0] == "**":
        return any(_match(parts[skipped:], globs[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], globs[0]) and _match(parts[1:], globs[1:])

"""The kinds of value that a config's keys take. A number or a switch may be written as text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from plait.config.layout import MAX_RANKS
from plait.errors import Refusal
from plait.tools.convert.parsing import Code, quoted, read_tree


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("input should be a number")
    try:
        return float(value) if isinstance(value, str) else value  # so that "1e3" is a whole number
    except ValueError:
        raise ValueError("input should be a number, such as 4, 0.5 or 1e-4") from None


Integer = Annotated[int, Field(ge=-(2**53), le=2**53), BeforeValidator(_number)]
Whole = Annotated[int, Field(ge=0, le=2**53), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1, le=2**53), BeforeValidator(_number)]
Ranks = Annotated[int, Field(ge=1, le=MAX_RANKS), BeforeValidator(_number)]
RanksOrNone = Annotated[int, Field(ge=-1, le=MAX_RANKS), BeforeValidator(_number)]
"""Where 0 or -1 means that the number is left open."""
ZeroStage = Annotated[int, Field(ge=0, le=3), BeforeValidator(_number)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
Betas = Annotated[list[Fraction], Field(min_length=2, max_length=2)]


_adapter = cache(TypeAdapter)


@dataclass
class ConfigEntry:
    """One key. An entry without arguments stands for a key that the config lacks."""

    key: str = ""
    written: Any = None
    value: Any = None
    """What is written, as the kind that it was read as; `None` if it is missing or open."""
    carried_to: list[str] = field(default_factory=list)
    dropped_because: str | None = None

    @property
    def is_open(self) -> bool:
        """Whether the config has the key, but leaves its value to a program."""
        return self.value is None and (isinstance(self.written, Code) or _word(self.written) == "auto")

    def or_default(self, default: Any) -> Any:
        """The default is that of the config's framework, so it doesn't hold for a value that is open."""
        return default if self.value is None and not self.is_open else self.value

    def drop(self, reason: str) -> None:
        self.dropped_because = self.dropped_because or reason


@dataclass(frozen=True)
class ForeignConfig:
    """A file, or one section of it."""

    path: Path
    tree: dict[str, Any]
    entries: dict[tuple[str, ...], ConfigEntry]
    prefix: tuple[str, ...] = ()

    @classmethod
    def load(cls, path: Path) -> Self:
        tree = read_tree(path)
        return cls(path, tree, {place: ConfigEntry(quoted(".".join(place)), value) for place, value in _leaves(tree)})

    def section(self, key: str) -> Self:
        return replace(self, prefix=self._place(key))

    def has(self, key: str) -> bool:
        return self.written(key) not in (None, {})

    def written(self, key: str) -> Any:
        value: Any = self.tree
        for name in self._place(key):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def read(self, kind: Any, *spellings: str) -> ConfigEntry:
        """The first of the keys that the config has."""
        entry = self._find(spellings)
        if entry.written is not None and not entry.is_open:
            try:
                entry.value = _adapter(kind).validate_python(entry.written)
            except ValidationError as error:
                reason = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise self.refusal(entry, reason[0].lower() + reason[1:]) from None
        return entry

    def read_name(self, *spellings: str) -> ConfigEntry:
        """A word or an imported name, in lower case."""
        entry = self._find(spellings)
        if isinstance(entry.written, Code):
            entry.value = entry.written.name and entry.written.name.lower()
        elif entry.written is not None and not entry.is_open:
            entry.value = _word(entry.written)
        return entry

    def read_choice(self, meanings: Mapping[str, Any], *spellings: str) -> ConfigEntry:
        """The meaning of one of a few words, in any letter case."""
        entry = self._find(spellings)
        word = _word(entry.written)
        if word in meanings:
            entry.value = meanings[word]
        elif entry.written is not None and not entry.is_open:
            raise self.refusal(entry, f"input should be one of {', '.join(meanings)}")
        return entry

    def drop(self, reasons: Mapping[str, str]) -> None:
        """Give reasons to the keys of this section that lack one. Each has globs, which match any part of a key."""
        start = len(self.prefix)
        for reason, globs in reasons.items():
            for glob in globs.split():
                for place, entry in self.entries.items():
                    if place[:start] == self.prefix and any(fnmatchcase(name, glob) for name in place[start:]):
                        entry.drop(reason)

    def refusal(self, entry: ConfigEntry, reason: str) -> Refusal:
        return Refusal(f"{quoted(self.path)}: {entry.key} is {quoted(repr(entry.written))}: {reason}.")

    def _place(self, key: str) -> tuple[str, ...]:
        return (*self.prefix, *key.split("."))

    def _find(self, spellings: tuple[str, ...]) -> ConfigEntry:
        places = [self._place(key) for key in spellings]
        given = [self.entries[place] for key, place in zip(spellings, places, strict=True) if self._is_leaf(key)]
        for entry in given[1:]:
            entry.drop(f"{given[0].key} is taken instead")
        if given:
            return given[0]
        if key := next(filter(self.has, spellings), None):
            raise Refusal(f"{quoted(self.path)}: {'.'.join(self._place(key))} is a section, but should be one value.")
        for outer in (self.entries.get(place[:length]) for place in places for length in range(1, len(place))):
            if outer and outer.is_open:
                return ConfigEntry(outer.key, outer.written)
            if outer and outer.value is None and outer.written not in (None, {}):
                raise self.refusal(outer, "input should be a section with keys")
        return ConfigEntry()

    def _is_leaf(self, key: str) -> bool:
        return self.has(key) and self._place(key) in self.entries


def _word(value: Any) -> str:
    return "" if value is None else str(value).strip().lower()


def _leaves(section: dict[str, Any], prefix: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in section.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value


@dataclass
class RecipeDraft:
    configs: list[ForeignConfig]
    """The given file, and any that it refers to."""
    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Where the recipe may not mean the same. They become comments in it, so they never quote the config's text."""

    def set(self, key: str, value: Any, *sources: ConfigEntry) -> None:
        """A value of `None` is unknown, and sets nothing."""
        for source in sources:
            if value is not None and source.value is not None:
                source.carried_to.append(key)
            elif source.is_open:
                cause = "auto" if isinstance(source.written, str) else "known only when the file runs"
                source.drop(f"{cause}, so left to the training script; set {key}")
        if value is not None:
            self.settings[key] = value

    def carry(self, key: str, entry: ConfigEntry, default: Any = None) -> None:
        """The default is the other framework's, which is written out since plait's may differ."""
        self.set(key, entry.or_default(default), entry)

    def carry_recompute(self, switch: ConfigEntry) -> None:
        """Off means little, since a script can turn it on. plait then recomputes only if memory is short."""
        if switch.value:
            self.set("layout.recompute", 1, switch)
        else:
            switch.drop("not turned on here; plait recomputes only if memory is short")


NO_CONTEXT_PARALLEL = "plait doesn't split attention along the sequence; these ranks become data ranks"
OWN_PASSES = "plait splits a step into passes itself, by layout.micro_batch_tokens"


@dataclass
class BatchSettings:
    """What a config says of: total = per_rank x accumulation x data ranks."""

    total: ConfigEntry = field(default_factory=ConfigEntry)
    per_rank: ConfigEntry = field(default_factory=ConfigEntry)
    accumulation: ConfigEntry = field(default_factory=ConfigEntry)
    processes: ConfigEntry = field(default_factory=ConfigEntry)
    """On all axes together."""
    context: ConfigEntry = field(default_factory=ConfigEntry)
    """Ranks that share the same rows on an axis that plait lacks."""


def carry_batch(draft: RecipeDraft, batch: BatchSettings) -> None:
    """Call it once the other axes are set."""
    context = batch.context.value or 1
    batch.context.drop(NO_CONTEXT_PARALLEL if context > 1 else "turned off")
    _carry_processes(draft, batch.processes)
    data = draft.settings.get("layout.data")
    ranks = max(1, data // context) if data else None
    if batch.total.value:
        draft.carry("train.batch_size", batch.total)
        _compare_with_parts(draft, batch, ranks, context)
    elif batch.per_rank.value and not batch.accumulation.is_open:
        rows = batch.per_rank.value * batch.accumulation.or_default(1)
        draft.set("train.batch_size", rows * (ranks or 1), batch.total, batch.per_rank, batch.accumulation)
        if not ranks:
            draft.notes.append(
                f"The config doesn't say how many ranks ran it. train.batch_size={rows} counts the rows of all ranks, "
                "so it is right for one: multiply it by the number of data-parallel ranks that you had."
            )
    else:
        _explain_unknown(draft, batch, ranks)


def _carry_processes(draft: RecipeDraft, processes: ConfigEntry) -> None:
    if processes.value is None or processes.value < 1:
        processes.drop("left to the launcher; plait uses all visible GPUs")
        return
    model_ranks = draft.settings.get("layout.tensor", 1) * draft.settings.get("layout.pipeline", 1)
    data, left_over = divmod(processes.value, model_ranks)
    if left_over or draft.settings.get("layout.data", data) != data:
        processes.drop("the sizes of the config's axes don't multiply to it")
    else:
        draft.set("layout.data", data, processes)


def _compare_with_parts(draft: RecipeDraft, batch: BatchSettings, ranks: int | None, context: int) -> None:
    if batch.per_rank.value and batch.accumulation.value:
        implied, left_over = divmod(batch.total.value, batch.per_rank.value * batch.accumulation.value)
        if left_over or ranks not in (None, implied):
            draft.notes.append("The config's batch is not micro-batch x accumulation x ranks. The total is taken.")
        else:
            draft.set("layout.data", implied * context, batch.per_rank, batch.accumulation)
    batch.per_rank.drop(OWN_PASSES)
    batch.accumulation.drop(OWN_PASSES)


def _explain_unknown(draft: RecipeDraft, batch: BatchSettings, ranks: int | None) -> None:
    draft.set("train.batch_size", None, batch.total, batch.per_rank, batch.accumulation)
    for part in (batch.per_rank, batch.accumulation):
        part.drop("only one factor of train.batch_size, and the others are not in the config")
    factors = (
        (batch.per_rank.value, "rows per device"),
        (batch.accumulation.value, "accumulation steps"),
        (ranks, "data-parallel ranks"),
    )
    product = " x ".join(f"{name} ({value})" if value else name for value, name in factors)
    draft.notes.append(f"Set train.batch_size to the rows of a step over all ranks: {product}.")


DEVICES = {"none": False, "false": False, "cuda": False, "cpu": True, "nvme": True, "true": True}
"""Whether a device, or an older switch, offloads."""


def carry_offload(draft: RecipeDraft, **switches: list[ConfigEntry]) -> None:
    """The keywords are values of `layout.offload`. Offloading parameters takes the optimizer along."""
    offload = next((name for name in ("auto", "parameters", "optimizer") if _any_on(switches.get(name, []))), None)
    for switch in (switch for group in switches.values() for switch in group):
        if switch.value or switch.is_open:
            draft.set("layout.offload", offload, switch)
        else:
            switch.drop("turned off")
        if str(switch.written).lower() == "nvme" and "layout.offload" in draft.settings:
            draft.notes.append("What was offloaded to NVMe goes to the host's memory.")


def _any_on(switches: list[ConfigEntry]) -> bool:
    return any(switch.value for switch in switches)


TORCH_ADAMW_DECAY = 0.01
_DEFAULT_LR = 1e-3


def carry_optimizer(
    draft: RecipeDraft, arguments: ForeignConfig, name: str, *sources: ConfigEntry, default_decay: float = 0.0
) -> None:
    draft.set("optimizer.name", name, *sources)
    draft.carry("optimizer.lr", arguments.read(Amount, "lr"), _DEFAULT_LR)
    if name == "sgd":
        draft.carry("optimizer.momentum", arguments.read(Fraction, "momentum"))
    else:
        draft.carry("optimizer.betas", arguments.read(Betas, "betas"))
        draft.carry("optimizer.eps", arguments.read(Amount, "eps"))
    draft.carry("optimizer.weight_decay", arguments.read(Amount, "weight_decay"), default_decay)
    if draft.settings.get("optimizer.weight_decay"):
        draft.notes.append("plait's weight decay skips biases and norms. Your script may have decayed them too.")
    arguments.drop({"plait's optimizers have no such option": "amsgrad nesterov dampening bias_correction maximize"})


def drop_optimizer(draft: RecipeDraft, section: ForeignConfig, kind: ConfigEntry) -> None:
    """Another optimizer's rate and decay would mislead."""
    reason = "it can't be told which optimizer this is" if kind.value is None else "plait has adamw, adam and sgd only"
    section.drop({reason: "*"})
    draft.notes.append("The optimizer is not carried over. Choose optimizer.name, and a rate that suits it.")


def carry_min_lr(draft: RecipeDraft, min_lr: float | None, source: ConfigEntry) -> None:
    if min_lr and min_lr > draft.settings.get("optimizer.lr", 0):
        source.drop("optimizer.lr is unknown or lower; set it, and then optimizer.min_lr")
    else:
        draft.set("optimizer.min_lr", min_lr, source)

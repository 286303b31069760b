"""What the converters share: the source config with a record for each key, the recipe draft, and common settings."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from math import gcd, prod
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from plait.config.layout import MAX_RANKS
from plait.config.optimizers import OPTIMIZERS
from plait.errors import Refusal
from plait.tools.convert.generated_code import GeneratedCode
from plait.tools.convert.parsing import RuntimeValue, quote, read_tree

# Why a key is dropped, where several frameworks have one like it.
LOSS_SCALE = "plait scales the loss of fp16 dynamically, by itself"
TUNING = "tunes speed or memory, and doesn't change the training"
LOGGING = "plait shows its progress, and writes every step to metrics.jsonl"
LAUNCH = "belongs to the launch; plait starts its own ranks, or joins torchrun's"
SAVING = "plait loads shard by shard, and writes its own checkpoints and a whole model"
NO_SUCH_FEATURE = "plait has no such feature"
OWN_CONTEXT_PARALLEL = "plait chooses how context ranks exchange tokens, and takes rows of any length"
EXPERTS_LIKE_THE_REST = "layout.tensor splits each expert, as it does the other layers"
OWN_ACCUMULATION = "plait splits a step into passes itself, by layout.micro_batch_tokens"

FILE_LOADERS = ("json", "csv", "parquet", "arrow", "text")
"""The datasets library takes these as a path, and then reads `data_files`."""


def _number(value: Any) -> Any:
    """A config may have its numbers as text."""
    if isinstance(value, bool):
        raise ValueError("input should be a number")
    try:
        return float(value) if isinstance(value, str) else value  # so that "1e3" is a whole number
    except ValueError:
        raise ValueError("input should be a number, such as 4, 0.5 or 1e-4") from None


Integer = Annotated[int, Field(ge=-(2**53), le=2**53), BeforeValidator(_number)]
NonNegativeInt = Annotated[int, Field(ge=0, le=2**53), BeforeValidator(_number)]
PositiveInt = Annotated[int, Field(ge=1, le=2**53), BeforeValidator(_number)]
RankCount = Annotated[int, Field(ge=1, le=MAX_RANKS), BeforeValidator(_number)]
RankCountOrAuto = Annotated[int, Field(ge=-1, le=MAX_RANKS), BeforeValidator(_number)]
"""Here 0 or -1 leaves the number to the launcher."""
ZeroStage = Annotated[int, Field(ge=0, le=3), BeforeValidator(_number)]
NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
Betas = Annotated[list[Fraction], Field(min_length=2, max_length=2)]


def _words(value: Any) -> Any:
    return re.findall(r"[^,\s]+", value) if isinstance(value, str) else value


def _names(value: Any) -> Any:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


Words = Annotated[list[str], BeforeValidator(_words)]
"""A list, or a text with commas or spaces between its items."""
Names = Annotated[list[str], BeforeValidator(_names)]
"""A list, or a text with commas between its items."""
_OFF = ("false", "no", "off", "0", "none", "null", "")


_adapter = cache(TypeAdapter)


@dataclass
class ConfigEntry:
    """One key of a config, and what became of it. An entry without arguments stands for a missing key."""

    key: str = ""
    written: Any = None
    value: Any = None
    """What is written, converted to the type that it was read as. It is `None` if it is missing or deferred."""
    mapped_to: list[str] = field(default_factory=list)
    drop_reason: str | None = None

    @property
    def is_deferred(self) -> bool:
        """Whether the config has the key, but leaves its value to a program, as `"auto"` does."""
        return self.value is None and (isinstance(self.written, RuntimeValue) or _lower(self.written) == "auto")

    def or_default(self, default: Any) -> Any:
        """The default is that of the config's framework, so it doesn't hold for a deferred value."""
        return default if self.value is None and not self.is_deferred else self.value

    def drop(self, reason: str) -> None:
        """Note why the key isn't carried over. The first reason counts."""
        self.drop_reason = self.drop_reason or reason


@dataclass(frozen=True)
class ForeignConfig:
    """Another framework's config file, or one section of it."""

    path: Path
    tree: dict[str, Any]
    entries: dict[tuple[str, ...], ConfigEntry]
    prefix: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What the `read` methods give for a key that is missing or empty."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """For a name that the `read` methods are asked for, the framework's own names, with spaces between them."""

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.of(path, read_tree(path))

    @classmethod
    def of(cls, path: Path, tree: dict[str, Any]) -> Self:
        return cls(path, tree, _entries(tree))

    def with_defaults(self, defaults: Mapping[str, Any], aliases: Mapping[str, str] | None = None) -> Self:
        """Both add to those that the config has, and are keyed by the names that the `read` methods are asked for."""
        return replace(self, defaults={**self.defaults, **defaults}, aliases={**self.aliases, **(aliases or {})})

    def section(self, key: str) -> Self:
        return self.child(*key.split("."))

    def child(self, *names: str) -> Self:
        """Unlike `section`, it takes names that have dots in them."""
        return replace(self, prefix=(*self.prefix, *names), defaults={}, aliases={})

    def sections(self, key: str) -> list[Self]:
        """Return the items of a list of sections. From then on, each of their keys is accounted for by itself."""
        place, items = self._place(key), self.written(key)
        if place in self.entries and items:
            if not (isinstance(items, list) and all(item and isinstance(item, dict) for item in items)):
                raise self.refusal(self.entries[place], "input should be a list of sections with keys")
            del self.entries[place]
            self.entries.update(_entries({str(index): item for index, item in enumerate(items)}, place))
        elif items and not isinstance(items, list):
            raise Refusal(f"{quote(self.path)}: {'.'.join(place)} should be a list. Put a dash before each item.")
        return [self.section(key).child(str(index)) for index in range(len(items or ()))]

    def find(self, name: str) -> Path | None:
        """Find a file that the config names. Its framework looks from where it was started, often a folder above."""
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
        folders = self.path.absolute().parents
        places = (path, *(folder / path for folder in folders[:5]), folders[0] / path.name)
        return next(filter(os.path.isfile, places), None)  # Path.is_file raises on a name that is too long

    def has(self, key: str) -> bool:
        return self.written(key) not in (None, {})

    def is_null(self, key: str) -> bool:
        """Whether the key is there without a value, which for some keys overrides a default."""
        return self._place(key) in self.entries and self.written(key) is None

    def written(self, key: str) -> Any:
        value: Any = self.tree
        for name in self._place(key):
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def read(self, kind: Any, *aliases: str) -> ConfigEntry:
        """Return the first of the keys that the config has, validated as the type `kind`."""
        entry = self._find(aliases)
        is_required = kind is not bool and self.defaults.get(aliases[0]) is not None  # so no script fills it in
        if entry.written is not None and (is_required or not entry.is_deferred):
            try:
                entry.value = _adapter(kind).validate_python(entry.written)
            except ValidationError as error:
                reason = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise self.refusal(entry, reason[0].lower() + reason[1:]) from None
        return entry

    def read_name(self, *aliases: str) -> ConfigEntry:
        """Read a word or an imported name, in lower case."""
        entry = self._find(aliases)
        if isinstance(entry.written, RuntimeValue):
            entry.value = entry.written.name and entry.written.name.lower()
        elif entry.written is not None and not entry.is_deferred:
            entry.value = _lower(entry.written)
        return entry

    def read_choice(self, meanings: Mapping[str, Any], *aliases: str) -> ConfigEntry:
        """Read one of the words in `meanings`, in any letter case, as its meaning."""
        entry = self._find(aliases)
        word = _lower(entry.written)
        if word in meanings:
            entry.value = meanings[word]
        elif entry.written is not None and not entry.is_deferred:
            raise self.refusal(entry, f"input should be one of {', '.join(meanings)}")
        return entry

    def read_free(self, key: str) -> ConfigEntry:
        """Read a value of any type, or a whole section, with the numbers and booleans that YAML would give."""
        place = self._place(key)
        if not self.has(key):
            return ConfigEntry()
        for inner in [own for own in self.entries if own[: len(place)] == place and own != place]:
            del self.entries[inner]
        entry = self.entries.setdefault(place, ConfigEntry(quote(".".join(place)), self.written(key)))
        entry.value = _typed(entry.written)
        return entry

    def drop(self, reasons: Mapping[str, str]) -> None:
        """Give a reason to each key of this section that lacks one. A reason's globs may match any part of a key."""
        start = len(self.prefix)
        for reason, globs in reasons.items():
            for glob in globs.split():
                for place, entry in self.entries.items():
                    if place[:start] == self.prefix and any(fnmatchcase(name, glob) for name in place[start:]):
                        entry.drop(reason)

    def matching(self, glob: str) -> list[ConfigEntry]:
        """Return the entries whose dotted key in this section matches, or which lie in a section that does."""
        start = len(self.prefix)
        keys = (
            (".".join(place[start:]), entry) for place, entry in self.entries.items() if place[:start] == self.prefix
        )
        return [entry for key, entry in keys if fnmatchcase(key, glob) or fnmatchcase(key, f"{glob}.*")]

    def refusal(self, entry: ConfigEntry, reason: str) -> Refusal:
        return Refusal(f"{quote(self.path)}: {entry.key} is {quote(repr(entry.written))}: {reason}.")

    def _place(self, key: str) -> tuple[str, ...]:
        return (*self.prefix, *key.split("."))

    def _find(self, names: tuple[str, ...]) -> ConfigEntry:
        aliases = tuple(alias for name in names for alias in self.aliases.get(name, name).split())
        places = [self._place(key) for key in aliases]
        given = [self.entries[place] for key, place in zip(aliases, places, strict=True) if self._is_leaf(key)]
        for entry in given[1:]:
            entry.drop(f"{given[0].key} is taken instead")
        if given:
            return given[0]
        if key := next(filter(self.has, aliases), None):
            raise Refusal(f"{quote(self.path)}: {'.'.join(self._place(key))} is a section, but should be one value.")
        for outer in (self.entries.get(place[:length]) for place in places for length in range(1, len(place))):
            if outer and outer.is_deferred:
                return ConfigEntry(outer.key, outer.written)
            if outer and outer.value is None and outer.written not in (None, {}):
                raise self.refusal(outer, "input should be a section with keys")
        return ConfigEntry(names[0], value=self.defaults.get(names[0]))

    def _is_leaf(self, key: str) -> bool:
        return self.has(key) and self._place(key) in self.entries


def _lower(value: Any) -> str:
    return "" if value is None else str(value).strip().lower()


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _typed(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if isinstance(value, str) and re.fullmatch(r"[-+]?[\d.]{1,30}e[-+]?\d{1,3}|[-+\w.]{1,30}", value):
        with suppress(ValueError, yaml.YAMLError):
            typed = float(value) if re.match(r"[-+\d.]+e", value) else yaml.safe_load(value)
            return typed if isinstance(typed, bool | int | float) else value
    return value


def _is_among(value: Any, words: tuple[str, ...] | list[str]) -> bool:
    if isinstance(value, list):
        return all(_is_among(item, words) for item in value)
    return _lower(value) in words or _typed(value) in map(_typed, words)


def _entries(section: dict[str, Any], prefix: tuple[str, ...] = ()) -> dict[tuple[str, ...], ConfigEntry]:
    return {place: ConfigEntry(quote(".".join(place)), value) for place, value in _leaves(section, prefix)}


def _leaves(section: dict[str, Any], prefix: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in section.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value


@dataclass
class RecipeDraft:
    """The recipe's settings and notes, as the converters fill them in."""

    configs: list[ForeignConfig]
    """The given file, and any that it refers to."""
    code: GeneratedCode
    ranks: int | None = None
    """The number of processes that ran the config, if the user has said so."""
    objective: str | None = None
    """What the config trains, if the user has said so."""
    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Warnings that the recipe may differ in meaning. They become its comments, so the config's text needs `quote`."""
    refusals: list[str] = field(default_factory=list)
    """What can't be dropped without changing the training. They are collected, so that one message has them all."""

    @property
    def data_and_context_ranks(self) -> int | None:
        data: int | None = self.settings.get("layout.data")
        return data and data * self.settings.get("layout.context", 1)

    @property
    def has_lora(self) -> bool:
        return any(key.startswith("model.lora") for key in self.settings)

    def rate_times(self, factor: float) -> float:
        """Return a multiple of `optimizer.lr`, without the digits that rounding adds."""
        return float(f"{factor * self.settings.get('optimizer.lr', 0):.12g}")

    def set(self, key: str, value: Any, *sources: ConfigEntry) -> None:
        """Set a recipe key, and note that in the entries that it comes from. `None` is unknown, and sets nothing."""
        for source in sources:
            if value is not None and source.value is not None:
                source.mapped_to.append(key)
            elif source.is_deferred:
                cause = "auto" if isinstance(source.written, str) else "known only when the file runs"
                source.drop(f"{cause}, so left to the training script; set {key}")
        if value is not None:
            self.settings[key] = value

    def carry(self, key: str, entry: ConfigEntry, default: Any = None) -> None:
        """Copy an entry's value. `default` is the other framework's, and is written out since plait's may differ."""
        self.set(key, entry.or_default(default), entry)

    def carry_switch(self, key: str, switch: ConfigEntry, value: Any = True) -> None:
        """Give the key this value if the switch is on, and else leave it at plait's default."""
        self.set(key, value if switch.value else None, switch)
        switch.drop("turned off")

    def carry_sources(self, key: str, sources: list[dict[str, Any]], *entries: ConfigEntry) -> None:
        """Set `data.train` or `data.eval`. A value in a source may be the entry that it comes from."""
        own = [value for source in sources for value in source.values() if isinstance(value, ConfigEntry)]
        values = [{name: getattr(value, "value", value) for name, value in source.items()} for source in sources]
        given = [{name: value for name, value in source.items() if value is not None} for source in values]
        self.set(key, given or None, *entries, *own)

    def carry_held_out(self, size: ConfigEntry) -> None:
        """Carry a share of the rows, or a number of them."""
        self.set(
            "data.eval", (size.value and (size.value if size.value < 1 else max(2, int(size.value)))) or None, size
        )
        size.drop("turned off")

    def carry_balancing_loss(self, weight: ConfigEntry) -> None:
        if weight.value:
            self.set("model.config.output_router_logits", True, weight)
            self.carry("model.config.router_aux_loss_coef", weight)
        weight.drop("turned off")

    def refuse(self, entry: ConfigEntry, reason: str) -> None:
        entry.drop(reason)
        self.refusals.append(
            f"{entry.key} is {quote(entry.value if entry.written is None else entry.written)}: {reason}"
        )

    def refuse_changes(self, config: ForeignConfig, reasons: Mapping[str, str]) -> None:
        """Refuse the keys that ask for what plait doesn't do, unless they are carried over or dropped already.

        Each reason has globs of dotted keys. `key=a|b` lists the harmless values, and a bare key is harmless when off.
        """
        for reason, rules in reasons.items():
            for glob, _, harmless in (rule.partition("=") for rule in rules.split()):
                for entry in config.matching(glob):
                    if entry.mapped_to or entry.drop_reason or entry.written in (None, {}, []):
                        continue
                    if _is_among(entry.written, harmless.split("|") if harmless else _OFF):
                        entry.drop("plait does that anyway" if harmless else "turned off")
                    else:
                        self.refuse(entry, reason)

    def refuse_unknown(self, config: ForeignConfig) -> None:
        """Refuse each key that nothing has accounted for, since it might change the training. It may be a secret."""
        for entry in config.entries.values():
            if not (entry.mapped_to or entry.drop_reason or entry.written in (None, {}, [])):
                self.refusals.append(f"{entry.key}: plait doesn't know this key, so it can't tell what it changes")

    def carry_recompute(self, switch: ConfigEntry) -> None:
        """Carry activation checkpointing over if it is on. Off means little, since a script can still turn it on."""
        if switch.value:
            self.set("layout.recompute", 1, switch)
        else:
            switch.drop("not turned on here; plait recomputes only if memory is short")

    def carry_activation_offload(self, switch: ConfigEntry) -> None:
        """What is offloaded is what activation checkpointing saves, so it turns that on too."""
        if switch.value:
            self.carry_recompute(switch)
            self.set("layout.offload_activations", True, switch)
        else:
            switch.drop("not turned on here; plait offloads activations only if memory is short")

    def carry_context(self, size: ConfigEntry) -> None:
        """Ranks that share a row add none to the batch, in all of the frameworks."""
        if size.value == 1:
            size.drop("turned off")
        else:
            self.carry("layout.context", size)


@dataclass
class BatchSettings:
    """What a config says about the terms of: total = per_rank x accumulation x data ranks."""

    total: ConfigEntry = field(default_factory=ConfigEntry)
    per_rank: ConfigEntry = field(default_factory=ConfigEntry)
    accumulation: ConfigEntry = field(default_factory=ConfigEntry)
    processes: ConfigEntry = field(default_factory=ConfigEntry)
    """The world size."""


def carry_batch(draft: RecipeDraft, batch: BatchSettings) -> None:
    """Set the global batch size and the data ranks. Call it once the other axes are set."""
    _carry_processes(draft, batch.processes)
    ranks = draft.settings.get("layout.data")
    if batch.total.value:
        draft.carry("train.batch_size", batch.total)
        _compare_with_parts(draft, batch, ranks)
    elif batch.per_rank.value and not batch.accumulation.is_deferred:
        rows = batch.per_rank.value * batch.accumulation.or_default(1)
        draft.set("train.batch_size", rows * (ranks or 1), batch.total, batch.per_rank, batch.accumulation)
        if not ranks:
            draft.notes.append(
                f"The config doesn't say how many ranks ran it. train.batch_size={rows} counts the rows of all ranks, "
                "so it is right for one: multiply it by the number of data-parallel ranks that you had."
                + (" Ranks that share a row count as one." if "layout.context" in draft.settings else "")
            )
    else:
        _explain_unknown(draft, batch, ranks)


def _carry_processes(draft: RecipeDraft, processes: ConfigEntry) -> None:
    if processes.value is None or processes.value < 1:
        processes.drop("left to the launcher; plait uses all visible GPUs")
        return
    model_ranks = prod(draft.settings.get(f"layout.{axis}", 1) for axis in ("context", "tensor", "pipeline"))
    data, left_over = divmod(processes.value, model_ranks)
    if left_over or draft.settings.get("layout.data", data) != data:
        processes.drop("the sizes of the config's axes don't multiply to it")
    else:
        draft.set("layout.data", data, processes)


def _compare_with_parts(draft: RecipeDraft, batch: BatchSettings, ranks: int | None) -> None:
    if batch.per_rank.value and batch.accumulation.value:
        implied, left_over = divmod(batch.total.value, batch.per_rank.value * batch.accumulation.value)
        if left_over or ranks not in (None, implied):
            draft.notes.append("The config's batch is not micro-batch x accumulation x ranks. The total is taken.")
        else:
            draft.set("layout.data", implied, batch.per_rank, batch.accumulation)
    batch.per_rank.drop(OWN_ACCUMULATION)
    batch.accumulation.drop(OWN_ACCUMULATION)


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


def carry_expert_parallel(draft: RecipeDraft, size: ConfigEntry) -> None:
    """Call it once the other axes are set. Other frameworks may lay expert ranks over their tensor ranks too."""
    experts, holders = size.value, draft.data_and_context_ranks
    if experts and holders and holders * draft.settings.get("layout.tensor", 1) % experts == 0:
        experts = gcd(experts, holders // draft.settings.get("layout.replicas", 1))
    draft.set("layout.expert", experts, size)
    if experts != size.value:
        draft.notes.append(
            f"plait takes expert ranks from the data and context ranks of one replica, so layout.expert is {experts} "
            f"in place of {size.value}. That changes speed and memory, and not the training."
        )


DEVICES = {"none": False, "false": False, "cuda": False, "cpu": True, "nvme": True, "true": True}
"""Whether each device name, or an older on/off switch, means offloading."""


def carry_offload(draft: RecipeDraft, **switches: list[ConfigEntry]) -> None:
    """The keywords are values of `layout.offload`. Offloading parameters takes the optimizer along."""
    offload = next((name for name in ("auto", "parameters", "optimizer") if _any_on(switches.get(name, []))), None)
    for switch in (switch for group in switches.values() for switch in group):
        if switch.value or switch.is_deferred:
            draft.set("layout.offload", offload, switch)
        else:
            switch.drop("turned off")
        if str(switch.written).lower() == "nvme" and "layout.offload" in draft.settings:
            draft.notes.append("What was offloaded to NVMe goes to the host's memory.")


def _any_on(switches: list[ConfigEntry]) -> bool:
    return any(switch.value for switch in switches)


TORCH_ADAMW_DECAY = 0.01
_DEFAULT_LR = 1e-3
_OPTION_TYPES = {"betas": Betas, "eps": NonNegativeFloat, "momentum": Fraction}
OTHER_RATES = {
    "muon": "plait scales Muon's updates to the size of AdamW's",
    "adafactor": "plait's Adafactor doesn't scale a step by its parameter's size",
}
"""The optimizers whose learning rate means something else in the other frameworks, with the reason."""


def carry_optimizer(
    draft: RecipeDraft, arguments: ForeignConfig, name: str, *sources: ConfigEntry, default_decay: float = 0.0
) -> None:
    """Carry an optimizer's arguments over. All frameworks name them as torch does."""
    draft.set("optimizer.name", name, *sources)
    if name in OTHER_RATES:
        draft.notes.append(f"The rate is not carried over, since {OTHER_RATES[name]}. Set optimizer.lr as for AdamW.")
        arguments.drop({f"plait's {name} takes one rate, of AdamW's size": "lr muon_lr adam_lr"})
    else:
        draft.carry("optimizer.lr", arguments.read(NonNegativeFloat, "lr"), _DEFAULT_LR)
    for key in OPTIMIZERS[name].options:
        draft.carry(f"optimizer.{key}", arguments.read(_OPTION_TYPES[key], key))
    draft.carry("optimizer.weight_decay", arguments.read(NonNegativeFloat, "weight_decay"), default_decay)
    if draft.settings.get("optimizer.weight_decay"):
        draft.notes.append("plait's weight decay skips biases and norms. Your script may have decayed them too.")
    arguments.drop({"plait's optimizers have no such option": "amsgrad nesterov dampening bias_correction maximize"})


def drop_optimizer(draft: RecipeDraft, section: ForeignConfig, kind: ConfigEntry) -> None:
    """Drop an unknown optimizer's whole section, since its rate and decay would mislead."""
    others = f"plait has {', '.join(OPTIMIZERS)}; another takes optimizer.name=FILE.py:FUNCTION"
    reason = "it can't be told which optimizer this is" if kind.value is None else others
    section.drop({reason: "*"})
    draft.notes.append("The optimizer is not carried over. Choose optimizer.name, and a rate that suits it.")


def carry_min_lr(draft: RecipeDraft, min_lr: float | None, source: ConfigEntry) -> None:
    if min_lr and min_lr > draft.settings.get("optimizer.lr", 0):
        source.drop("optimizer.lr is unknown or lower; set it, and then optimizer.min_lr")
    else:
        draft.set("optimizer.min_lr", min_lr, source)

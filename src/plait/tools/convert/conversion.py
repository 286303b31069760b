"""Picks the converter for a config file, and writes the recipe with an account of what became of each key."""

import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from plait.config.key_aliases import detect_trainer
from plait.config.loading import set_nested
from plait.config.recipe import Recipe
from plait.errors import Refusal
from plait.tools.convert.accelerate import convert_accelerate, is_accelerate
from plait.tools.convert.axolotl.converter import convert_axolotl
from plait.tools.convert.colossalai import convert_colossalai
from plait.tools.convert.core import ConfigEntry, ForeignConfig, RecipeDraft
from plait.tools.convert.deepspeed import convert_deepspeed, is_deepspeed
from plait.tools.convert.generated_code import GeneratedCode
from plait.tools.convert.llamafactory.converter import convert_llamafactory
from plait.tools.convert.llamafactory.v1 import convert_llamafactory_v1, is_v1
from plait.tools.convert.parsing import RuntimeValue, is_python, quote
from plait.tools.convert.trl import convert_trl
from plait.training.recipes import KEYS_OF_CONFIGS, read_recipe

_COMMENTS = textwrap.TextWrapper(100, "# - ", "#   ", break_long_words=False, break_on_hyphens=False)

_DECISIVE_KEYS = (
    *("train.batch_size", "train.epochs", "train.precision", "train.clip"),
    *("optimizer.name", "optimizer.lr", "optimizer.weight_decay", "optimizer.schedule", "optimizer.warmup"),
)
"""These keys change what is learnt, and often stand in a training script instead of its config."""


@dataclass(frozen=True)
class Conversion:
    recipe: str
    """The recipe as YAML."""
    account: list[str]
    """Lines that say what became of each key."""
    notes: list[str]


_TRAINERS: dict[str, Callable[[RecipeDraft, ForeignConfig], None]] = {
    "Axolotl": convert_axolotl,
    "LlamaFactory": lambda draft, config: (convert_llamafactory_v1 if is_v1(config) else convert_llamafactory)(
        draft, config
    ),
    "TRL": convert_trl,
}
"""The converter for each name that `detect_trainer` gives, by its first word."""
_MOST_REFUSALS = 20


def convert(path: Path, ranks: int | None = None, objective: str | None = None, folder: Path = Path()) -> Conversion:
    """If the recipe needs a file of functions, that is written into `folder`."""
    config = ForeignConfig.load(path)
    draft = RecipeDraft([config], GeneratedCode.for_config(path, folder), ranks, objective)
    framework = _run_converter(draft, config)
    if not framework:
        raise Refusal(
            f"{quote(path)} has no setting of TRL, Axolotl, LlamaFactory, DeepSpeed, Accelerate or ColossalAI. "
            "Give one of their configs."
        )
    if refusals := list(dict.fromkeys(draft.refusals)):
        rest = [f"and {len(refusals) - _MOST_REFUSALS} more"] if refusals[_MOST_REFUSALS:] else []
        raise Refusal(
            f"{quote(path)} can't be converted without changing what it trains:\n"
            + "".join(f"  {line}.\n" for line in [*refusals[:_MOST_REFUSALS], *rest])
            + "To train without a setting, remove it from the config and convert again."
        )
    recipe = _validate(draft, path)
    if framework not in _TRAINERS:
        _note_defaults(draft, recipe)
    if draft.code.text:
        written = draft.code.write()
        draft.settings = _with_path(draft.settings, f"{draft.code.path}:", f"{written}:")
        draft.notes.append(f"The recipe needs {quote(written)}, which has been written.")
    notes = list(dict.fromkeys(draft.notes))
    account = [line for each in draft.configs for line in describe_keys(each)]
    return Conversion(format_recipe(framework, draft.settings, notes), account, notes)


class _Dumper(yaml.SafeDumper):
    """Writes a text of several lines, such as a template, as a block."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def format_recipe(framework: str, settings: Mapping[str, Any], notes: list[str]) -> str:
    order = [
        f"{name}.{key}"
        for name, section in Recipe.model_fields.items()
        for key in getattr(section.annotation, "model_fields", ())
    ]
    ranks = {key: rank for rank, key in enumerate(order)}
    sections: dict[str, Any] = {}
    for key in sorted(settings, key=lambda key: ranks.get(".".join(key.split(".")[:2]), len(ranks))):
        set_nested(sections, key, settings[key])
    missing = [
        f" {key}={word}" for key, word in (("model.name", "MODEL"), ("data.train", "DATA")) if key not in settings
    ]
    comments = [f"# Converted from {framework}. Run it with: plait train RECIPE.yaml{''.join(missing)}"]
    for note in notes:
        comments += _COMMENTS.wrap(note)
    return "\n".join([*comments, yaml.dump(sections, Dumper=_Dumper, sort_keys=False) if sections else ""])


def _with_path(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: _with_path(inner, old, new) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_path(inner, old, new) for inner in value]
    return new + value.removeprefix(old) if isinstance(value, str) and value.startswith(old) else value


def describe_keys(config: ForeignConfig) -> Iterator[str]:
    """Yield lines in which every key appears once. Keys that are dropped for one reason stand together."""
    yield f"{quote(config.path)}:"
    dropped: dict[str, list[str]] = {}
    for entry in config.entries.values():
        if entry.mapped_to:
            yield f"  carried {entry.key} -> {', '.join(dict.fromkeys(entry.mapped_to))}"
        else:
            dropped.setdefault(_reason(entry), []).append(entry.key)
    for reason, keys in dropped.items():
        yield f"  dropped {', '.join(keys)}: {reason}"


def _reason(entry: ConfigEntry) -> str:
    if entry.written in (None, {}, []):
        return "empty"
    if entry.drop_reason:
        return entry.drop_reason
    if isinstance(entry.written, RuntimeValue):
        return f"only running line {entry.written.line} would give its value"
    return "not a setting that plait knows"


def _run_converter(draft: RecipeDraft, config: ForeignConfig) -> str | None:
    """Fill in the draft, and return the name of the config's framework, if it has one."""
    if is_python(config.path):
        convert_colossalai(draft, config)
        has_own_dicts = any(map(config.has, ("parallel", "zero", "fp16", "plugin")))
        return "ColossalAI" if has_own_dicts or any(entry.mapped_to for entry in config.entries.values()) else None
    if (trainer := detect_trainer(config.tree)) and not any(map(config.has, KEYS_OF_CONFIGS)):
        name = trainer.split()[0]
        if name not in _TRAINERS:
            raise Refusal(f"{quote(config.path)} is a config of {trainer}, which plait can't convert.")
        _TRAINERS[name](draft, config)
        draft.refuse_unknown(config)
        return name
    if draft.ranks or draft.objective:
        raise Refusal("--ranks and --objective are for the configs of TRL, Axolotl and LlamaFactory. Leave them out.")
    if is_accelerate(config):
        convert_accelerate(draft, config)
        return "Accelerate"
    if is_deepspeed(config):
        convert_deepspeed(draft, config)
        return "DeepSpeed"
    return None


def _validate(draft: RecipeDraft, path: Path) -> Recipe:
    try:
        return read_recipe(draft.settings | {"model.name": "any/model"})
    except Refusal as error:
        raise Refusal(f"{quote(path)} gives a recipe that can't run: {error}") from None


def _note_defaults(draft: RecipeDraft, recipe: Recipe) -> None:
    values = {f"{name}.{key}": value for name, section in recipe.model_dump().items() for key, value in section.items()}
    settled = {*draft.settings, "train.epochs"} if "train.steps" in draft.settings else set(draft.settings)
    defaults = [key if values[key] is None else f"{key}={values[key]}" for key in _DECISIVE_KEYS if key not in settled]
    if defaults:
        draft.notes.append(
            f"The config doesn't settle these, so plait's defaults apply: {', '.join(defaults)}. "
            "Compare them with your training script and its arguments."
        )

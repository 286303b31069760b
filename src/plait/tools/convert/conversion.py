"""From a config's file to a recipe that plait accepts, and remarks on it."""

from dataclasses import dataclass
from pathlib import Path

from plait.errors import Refusal
from plait.tools.convert.accelerate import convert_accelerate, is_accelerate
from plait.tools.convert.colossalai import convert_colossalai
from plait.tools.convert.config import ForeignConfig
from plait.tools.convert.deepspeed import convert_deepspeed, is_deepspeed
from plait.tools.convert.draft import RecipeDraft
from plait.tools.convert.files import is_python
from plait.tools.convert.quoting import quoted
from plait.tools.convert.writing import account_of, recipe_text
from plait.training.other_names import detect_trainer
from plait.training.recipe import Recipe
from plait.training.settings import KEYS_OF_CONFIGS, read_recipe

_DECISIVE_KEYS = (
    *("train.batch_size", "train.epochs", "train.precision", "train.clip"),
    *("optimizer.name", "optimizer.lr", "optimizer.weight_decay", "optimizer.schedule", "optimizer.warmup"),
)
"""Those that change what is learnt, and that a training script often holds."""


@dataclass(frozen=True)
class Conversion:
    recipe: str
    """In YAML."""
    account: list[str]
    """Lines that say what became of each key."""
    notes: list[str]


def convert(path: Path) -> Conversion:
    config = ForeignConfig.load(path)
    draft = RecipeDraft([config])
    framework = _fill(draft, config)
    if not framework:
        raise Refusal(
            f"{quoted(path)} has no setting of DeepSpeed, Accelerate or ColossalAI. Give one of their configs."
        )
    _note_defaults(draft, _validated(draft, path))
    notes = list(dict.fromkeys(draft.notes))
    account = [line for each in draft.configs for line in account_of(each)]
    return Conversion(recipe_text(framework, draft.settings, notes), account, notes)


def _fill(draft: RecipeDraft, config: ForeignConfig) -> str | None:
    if is_python(config.path):
        convert_colossalai(draft, config)
        has_own_dicts = any(map(config.has, ("parallel", "zero", "fp16", "plugin")))
        return "ColossalAI" if has_own_dicts or any(entry.carried_to for entry in config.entries.values()) else None
    if (trainer := detect_trainer(config.tree)) and not any(map(config.has, KEYS_OF_CONFIGS)):
        raise Refusal(
            f"{quoted(config.path)} is a config of {trainer}, which plait can't convert. It converts those of "
            "DeepSpeed, Accelerate and ColossalAI. Write a recipe: a setting that you give by its old name is refused "
            "with the key that takes its place."
        )
    if is_accelerate(config):
        convert_accelerate(draft, config)
        return "Accelerate"
    if is_deepspeed(config):
        convert_deepspeed(draft, config)
        return "DeepSpeed"
    return None


def _validated(draft: RecipeDraft, path: Path) -> Recipe:
    try:
        return read_recipe(draft.settings | {"model.name": "any/model"})
    except Refusal as error:
        raise Refusal(f"{quoted(path)} gives a recipe that can't run: {error}") from None


def _note_defaults(draft: RecipeDraft, recipe: Recipe) -> None:
    values = {f"{name}.{key}": value for name, section in recipe.model_dump().items() for key, value in section.items()}
    settled = {*draft.settings, *["train.epochs"] * ("train.steps" in draft.settings)}
    defaults = [key if values[key] is None else f"{key}={values[key]}" for key in _DECISIVE_KEYS if key not in settled]
    if defaults:
        draft.notes.append(
            f"The config doesn't settle these, so plait's defaults apply: {', '.join(defaults)}. "
            "Compare them with your training script and its arguments."
        )

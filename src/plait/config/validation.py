"""Making a recipe of settings, or saying what is wrong with them."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic import ValidationError

from plait.config.key_aliases import suggest_key
from plait.errors import Refusal, is_misspelt
from plait.config.recipe import OBJECTIVES, DataSource, LoraSection, Recipe, idle_sections
from plait.config.values import is_code_reference

_SECTIONS: dict[str, Any] = {name: field.annotation for name, field in Recipe.model_fields.items()}
_KEYS = {f"{name}.{key}": field for name, section in _SECTIONS.items() for key, field in section.model_fields.items()}
_KEYS |= {f"model.lora.{key}": field for key, field in LoraSection.model_fields.items()}
_SOURCES = ("data.train", "data.eval")
_MAPPINGS = ("model.config", "data.columns", "tokenizer.template_kwargs")
_VAGUE = (
    *("name", "data", "train", "eval", "config", "revision", "plan", "rank", "alpha", "dropout", "targets"),
    *("adapter", "dir", "keep", "dtype", "columns"),
)
"""Names that mean something else in another section."""


def takes_text(key: str) -> bool:
    """Whether a key's value is a name or a path, in which `007` is no number."""

    def is_text(annotation: Any) -> bool:
        return annotation is str or any(is_text(inner) for inner in get_args(annotation)[:1])

    if key.startswith(_SOURCES) or key.startswith("data.columns."):
        return not key.endswith((".weight", ".columns"))
    return key in _KEYS and key not in _MAPPINGS and is_text(_KEYS[key].annotation)


def validate(settings: Mapping[str, Any]) -> Recipe:
    sections: dict[str, Any] = {name: {} for name in _SECTIONS} | {
        name: value for name, value in settings.items() if value is not None or name not in _SECTIONS
    }
    try:
        recipe = Recipe.model_validate(sections)
    except ValidationError as error:
        # A misspelt key explains a missing one, so it comes first.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise Refusal(_explain(problems[0])) from None
    recipe.layout.as_layout()
    optimizer = recipe.optimizer
    if optimizer.min_lr > optimizer.lr:
        raise Refusal(
            f"optimizer.min_lr={optimizer.min_lr} is above optimizer.lr={optimizer.lr}. Set optimizer.min_lr=0."
        )
    if optimizer.momentum and optimizer.name != "sgd":
        raise Refusal(f"optimizer.momentum is for optimizer.name=sgd; {optimizer.name} takes optimizer.betas.")
    for key in {"local", "return_dict_in_generate", "seed"} & recipe.generate.model_dump().keys():
        raise Refusal(f"generate.{key} is not a key of a recipe. {'Set train.seed' if key == 'seed' else 'Drop it'}.")
    recipe.model.lora = recipe.model.lora and recipe.model.lora.with_defaults()
    name = recipe.train.objective
    if name in ("ppo", "grpo") and not getattr(recipe, name).reward:
        raise Refusal(f"{name}.reward is required. Set it to a classifier's name or folder, or FILE.py:FUNCTION.")
    return recipe


def _explain(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"][: 3 if problem["loc"][:2] == ("model", "lora") else 2]))
    if problem["loc"][1:2] == ("reward",) and key in _KEYS:
        return (
            f"{key} takes a classifier's name or folder, FILE.py:FUNCTION, or a list of them, in which one may be "
            f"{{name: ..., weight: 0.5, label: ...}}. {problem['msg'].removeprefix('Value error, ').capitalize()}."
        )
    if key in _SOURCES and isinstance(problem["loc"][-1], str) and len(problem["loc"]) > 3:
        inner = [part for part in problem["loc"][3:] if isinstance(part, str)]
        return (
            f"{key} has a source whose `{inner[0]}` is wrong: {problem['msg'].removeprefix('Value error, ').lower()}. "
            f"A source is a file, glob, folder or hub name, or has the keys {', '.join(DataSource.model_fields)}."
        )
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        if "." not in key and isinstance(problem["input"], dict) and problem["input"]:
            key += f".{next(iter(problem['input']))}"
        return f"{key[:200]} is not a key of a recipe. {suggest_key(key) or _keys_meant(key)}"
    if key in _SECTIONS and "\N{NO-BREAK SPACE}" in str(problem["input"]):
        return f"{key} has a no-break space, where YAML takes only plain ones."
    if key in _SECTIONS:
        first = next((_example(known) for known in _KEYS if known.startswith(f"{key}.")), f"{key}.NAME=VALUE")
        remedy = f"train.objective={problem['input']}" if key == "objective" else first
        return f"{key} is a section, not a key. Set {'' if key == 'objective' else 'its keys, such as '}{remedy}."
    if problem["type"] == "missing":
        return f"{key} is required. Set it, such as {_example(key)}."
    reason = problem["msg"].removeprefix("Value error, ")
    return f"{key} is {str(problem['input'])[:80]!r}: {reason[0].lower()}{reason[1:]}. Try {_example(key)}."


def _keys_meant(key: str) -> str:
    """A key that merely looks alike would be taken on trust, so those of the section are listed instead."""
    section, _, name = key.rpartition(".")
    places = {known: known.rpartition(".")[::2] for known in _KEYS}
    near = [known for known, (own, _) in places.items() if _is_meant_for(section, own)]
    meant = [known for known in near if places[known][1] == name]
    meant = meant or [known for known in near if is_misspelt(name, places[known][1])]
    for known, (own, own_name) in places.items() if not meant else ():
        is_clear = not section or not (own_name in _VAGUE or own in OBJECTIVES)
        if is_clear and (name == own_name or (len(name) > 4 and is_misspelt(name, own_name))):
            meant.append(known)
    if meant:
        return f"Did you mean {' or '.join(meant)}?"
    return f"Those of its section are {', '.join(near)}." if near else f"The sections are {', '.join(_SECTIONS)}."


def _is_meant_for(given: str, section: str) -> bool:
    """As `optimiser`, `training` and `lora` are. The objectives' own names differ by a letter."""
    if given in _SECTIONS or "." in given:
        return given == section
    own = section.rpartition(".")[2]
    return is_misspelt(given, own) or (len(given) > 3 and given[:4] == own[:4])


def _example(key: str) -> str:
    return f"{key}={(_KEYS[key].examples or [''])[0]}"


def refuse_idle_settings(recipe: Recipe) -> None:
    """As a new run starts. A stored one goes on as it began."""
    for key, cause, remedy in (*_of_other_objectives(recipe), *_others(recipe)):
        raise Refusal(f"{key} would have no effect, since {cause}. {remedy}.")


def _of_other_objectives(recipe: Recipe) -> Iterator[tuple[str, str, str]]:
    """A run's own recipe has all sections at their defaults, but it also names its objective."""
    is_named = "objective" in recipe.train.model_fields_set
    for name in idle_sections(recipe.train.objective):
        section = getattr(recipe, name)
        if given := section.model_dump(exclude_unset=True, exclude_defaults=is_named):
            wanted = name if name in OBJECTIVES else "FILE.py:CLASS"
            cause = f"train.objective is {recipe.train.objective}"
            yield f"{name}.{next(iter(given))}", cause, f"Set train.objective={wanted}, or drop it with {name}=null"


def _others(recipe: Recipe) -> Iterator[tuple[str, str, str]]:
    objective, held_out = recipe.train.objective, recipe.data.eval
    if isinstance(held_out, list) and len({1 if own.weight is None else own.weight for own in held_out} - {0}) > 1:
        yield "A weight in data.eval", "an evaluation takes each row once", "Drop the weights"
    for source in (*recipe.ppo.reward, *recipe.grpo.reward):
        if source.label and is_code_reference(source.name):
            yield f"A label in {objective}.reward", f"{source.name} is a function", "Drop it: it is for a classifier"

"""Turns plain settings into a `Recipe`, or refuses them with a message that names a setting that works."""

import logging
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, get_args

from pydantic import ValidationError, create_model
from pydantic.fields import FieldInfo

from plait.config.key_aliases import suggest_key, suggest_optimizer
from plait.config.optimizers import LISTED_OPTIONS, OPTIMIZERS
from plait.config.recipe import (
    DataSource,
    LoraSection,
    OptimizerGroup,
    OptimizerSection,
    Recipe,
    RewardedSection,
    RolloutSection,
    Section,
    unused_sections,
)
from plait.config.reward_options import BUILT_IN_REWARDS
from plait.config.values import parse_epochs
from plait.errors import Refusal, is_misspelt, without_secrets

log = logging.getLogger("plait")

_SOURCES = ("data.train", "data.eval")
_MAPPINGS = ("model.config", "data.columns", "data.image_processor", "tokenizer.template_kwargs")
_ADDRESSES = ("rollout.server", "output.hub")
"""Users may take these for the place of a password or a token, in any form."""
_AMBIGUOUS_NAMES = (
    *("name", "data", "train", "eval", "config", "revision", "plan", "rank", "alpha", "dropout", "targets"),
    *("adapter", "dir", "keep", "dtype", "columns"),
)
"""These mean something else in another section, so they are never suggested across sections."""


class RecipeSchema:
    """All keys of a recipe: those of its fixed sections, and those of a section for each built-in objective."""

    def __init__(self, objectives: Mapping[str, type[Section] | None]) -> None:
        self.objectives = list(objectives)
        fixed: dict[str, Any] = {name: field.annotation for name, field in Recipe.model_fields.items()}
        self.sections = fixed | {name: section for name, section in objectives.items() if section}
        self.keys: dict[str, FieldInfo] = {
            f"{name}.{key}": field
            for name, section in (self.sections | {"model.lora": LoraSection}).items()
            for key, field in section.model_fields.items()
        }

    def validate(self, settings: Mapping[str, Any]) -> Recipe:
        """Returns the recipe for nested settings, in which whole sections may be missing or `None`."""
        given = {name: value for name, value in settings.items() if value is not None or name not in self.sections}
        sections: dict[str, Any] = {name: {} for name in self.sections} | given
        try:
            validated = _model_of(tuple(self.sections.items())).model_validate(sections, context=self.objectives)
        except ValidationError as error:
            # A misspelt key explains a missing one, so it comes first.
            problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            raise Refusal(self._explain(problems[0])) from None
        recipe = Recipe.model_construct(**dict(validated))
        recipe.model.lora = recipe.model.lora and recipe.model.lora.with_defaults()
        _check_consistency(recipe)
        return recipe

    def takes_text(self, key: str) -> bool:
        """Returns whether a key's value is a name or a path, in which `007` is not a number."""
        if key.startswith((*_SOURCES, "data.columns.", "train.sample_prompts")):
            return not key.endswith((".weight", ".columns"))
        return key in self.keys and key not in _MAPPINGS and _is_text(self.keys[key].annotation)

    def _explain(self, problem: Any) -> str:
        location, reason = problem["loc"], problem["msg"].removeprefix("Value error, ")
        key = ".".join(map(str, location[: 3 if location[:2] == ("model", "lora") else 2]))
        if location[1:2] == ("reward",) and key in self.keys:
            return (
                f"{key} takes a classifier's name or folder, FILE.py:FUNCTION, a built-in reward "
                f"({', '.join(BUILT_IN_REWARDS)}), or a list of them, in which one may be "
                f"{{name: ..., weight: 0.5, label: ...}}. {reason[0].upper()}{reason[1:]}."
            )
        if key in _SOURCES and isinstance(location[-1], str) and len(location) > 3:
            inner = [part for part in location[3:] if isinstance(part, str)]
            return (
                f"{key} has a source whose `{inner[0]}` is wrong: {reason.lower()}. "
                f"A source is a file, glob, folder or hub name, or has the keys {', '.join(DataSource.model_fields)}."
            )
        if key == "optimizer.groups":
            inner = [part for part in location[2:] if isinstance(part, str)]
            reason = "an entry is not a mapping" if problem["type"] == "model_type" else reason
            return (
                f"{key} has a wrong {f'`{inner[0][:80]}`' if inner else 'form'}: {reason.lower()}. It is a list, whose "
                f'entries have the keys {", ".join(OptimizerGroup.model_fields)}. Try "{self._example(key)}".'
            )
        if key == "optimizer.name" and (advice := suggest_optimizer(str(problem["input"]))):
            return f"{key} is {_quoted(key, problem['input'])}, which is not one of plait's optimizers. {advice}"
        if key in ("adapter", "model.lora") and problem["input"] == "qlora":
            return f"{key}=qlora is not a setting of a recipe. Set model.lora=true model.quantize=nf4."
        if problem["type"] in ("extra_forbidden", "invalid_key"):
            if "." not in key and isinstance(problem["input"], dict) and problem["input"]:
                key += f".{next(iter(problem['input']))}"
            return f"{key[:200]} is not a key of a recipe. {suggest_key(key) or self._suggest_similar(key)}"
        if key in self.sections:
            return self._explain_section(key, problem["input"])
        if problem["type"] == "missing":
            return f"{key} is required. Set it, such as {self._example(key)}."
        return f"{key} is {_quoted(key, problem['input'])}: {reason[0].lower()}{reason[1:]}. Try {self._example(key)}."

    def _explain_section(self, name: str, value: Any) -> str:
        if "\N{NO-BREAK SPACE}" in str(value):
            return f"{name} has a no-break space, where YAML takes only plain ones."
        if name == "objective":
            return f"{name} is a section, not a key. Set train.objective={value if isinstance(value, str) else 'NAME'}."
        example = next((self._example(key) for key in self.keys if key.startswith(f"{name}.")), f"{name}.NAME=VALUE")
        return f"{name} is a section, not a key. Set its keys, such as {example}."

    def _suggest_similar(self, key: str) -> str:
        """Suggests only close matches. A user would trust a key that merely looks alike, so else it lists them all."""
        section, _, name = key.rpartition(".")
        parts = {known: known.rpartition(".")[::2] for known in self.keys}
        nearby = [known for known in parts if self._is_same_section(section, parts[known][0])]

        def matches_elsewhere(other_section: str, other_name: str) -> bool:
            is_clear = not section or not (other_name in _AMBIGUOUS_NAMES or other_section in self.objectives)
            return is_clear and (name == other_name or (len(name) > 4 and is_misspelt(name, other_name)))

        matches = (
            [known for known in nearby if parts[known][1] == name]
            or [known for known in nearby if is_misspelt(name, parts[known][1])]
            or [known for known in parts if matches_elsewhere(*parts[known])]
        )
        if matches:
            return f"Did you mean {' or '.join(matches)}?"
        if nearby:
            return f"Those of its section are {', '.join(nearby)}."
        return f"The sections are {', '.join(self.sections)}."

    def _is_same_section(self, given: str, section: str) -> bool:
        """Accepts `optimiser`, `training` and `lora`. Real names must match, as `ppo` and `dpo` differ by a letter."""
        if given in self.sections or "." in given:
            return given == section
        name = section.rpartition(".")[2]
        return is_misspelt(given, name) or (len(given) > 3 and given[:4] == name[:4])

    def _example(self, key: str) -> str:
        field = self.keys[key]
        return f"{key}={field.examples[0] if field.examples else field.default}"


@cache
def _model_of(sections: tuple[tuple[str, Any], ...]) -> type[Section]:
    fields: dict[str, Any] = {name: (section, ...) for name, section in sections}
    return create_model("Recipe", __base__=Section, **fields)


def _quoted(key: str, value: Any) -> str:
    """A list's commas cut a password into pieces that no pattern knows, and a mapping may hold one by any name."""
    if isinstance(value, list | tuple | set | Mapping) and not all(isinstance(each, int | float) for each in value):
        return "a mapping" if isinstance(value, Mapping) else "a list"
    return "wrong" if key in (*_MAPPINGS, *_ADDRESSES) or "@" in str(value) else repr(without_secrets(str(value))[:80])


def _is_text(annotation: Any) -> bool:
    return annotation is str or any(_is_text(inner) for inner in get_args(annotation)[:1])


def _check_consistency(recipe: Recipe) -> None:
    """Refuses settings that are valid alone, but not together."""
    recipe.layout.as_layout()
    _check_optimizer(recipe.optimizer)
    _check_rollout(recipe.rollout)
    _check_streaming(recipe)
    for key in {"local", "return_dict_in_generate", "seed"} & recipe.generate.model_dump().keys():
        raise Refusal(f"generate.{key} is not a key of a recipe. {'Set train.seed' if key == 'seed' else 'Drop it'}.")
    if isinstance(settings := recipe.objective_settings, RewardedSection) and not (
        settings.reward or settings.environment
    ):
        name = recipe.train.objective
        raise Refusal(f"{name}.reward is required. Set it to a classifier's name or folder, or FILE.py:FUNCTION.")


def _check_streaming(recipe: Recipe) -> None:
    """Refuses what would take a pass over all rows."""
    data, output = recipe.data, recipe.output
    if not data.streaming:
        if data.skip_bad_rows:
            raise Refusal(
                "data.skip_bad_rows is for data.streaming=true. Without that, a bad row is refused before the first "
                "step: mend it, or drop it with data.transform."
            )
        return
    if data.deduplicate:
        raise Refusal("data.deduplicate compares all rows, which data.streaming doesn't keep. Turn one of them off.")
    if isinstance(data.eval, float):
        raise Refusal(
            f"data.eval={data.eval:g} holds out rows that are chosen among all, which data.streaming doesn't read "
            "beforehand. Move some rows into a file of their own, and set data.eval to that."
        )
    for source in (source for source in data.train if "[" in (source.split or "")):
        raise Refusal(
            f"data.train has the slice {source.split}, but data.streaming doesn't count rows. Leave the slice out, "
            "since train.steps says how much is read, or set data.streaming=false."
        )
    intervals = {"train.eval_every": recipe.train.eval_every, "output.save_every": output.save_every}
    for key, every in (intervals | {"output.export_every": output.export_every}).items():
        if parse_epochs(every):
            raise Refusal(f"{key} is in epochs, whose length data.streaming doesn't know. Give a number of steps.")


def _check_rollout(settings: RolloutSection) -> None:
    """Any further part of a URL may be a secret, which the run would store. So the message doesn't quote it."""
    if settings.server and not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/v1)?/?", settings.server):
        raise Refusal(
            "rollout.server takes only a scheme, a host and a port, such as rollout.server=http://localhost:8000. "
            "If the server needs a key, put that into the environment variable VLLM_API_KEY."
        )
    low, high = settings.vllm_importance_sampling_clip_min, settings.vllm_importance_sampling_clip_max
    if low and high and low >= high:
        raise Refusal(f"rollout.vllm_importance_sampling_clip_min={low} must be below its clip_max, which is {high}.")


def _check_optimizer(settings: OptimizerSection) -> None:
    if settings.min_lr > settings.lr:
        raise Refusal(
            f"optimizer.min_lr={settings.min_lr} is above optimizer.lr={settings.lr}. Set optimizer.min_lr=0."
        )
    for key in _ignored_options(settings):
        if not (settings.name == "sgd" and key in ("betas", "eps")):  # a released plait has let these pass
            raise Refusal(_explain_ignored_option(settings, key))
    for group in settings.groups:
        if group.lr is None and group.weight_decay is None:
            raise Refusal(f"optimizer.groups has {group.parameters} without settings. Give it an lr or a weight_decay.")


def _ignored_options(settings: OptimizerSection) -> list[str]:
    return [key for key in LISTED_OPTIONS if key not in settings.spec.options and getattr(settings, key) is not None]


def _explain_ignored_option(settings: OptimizerSection, key: str) -> str:
    others = " or ".join(name for name, spec in OPTIMIZERS.items() if key in spec.options)
    instead = ", ".join(f"optimizer.{option}" for option in settings.spec.options) or "no such options"
    return (
        f"optimizer.{key} is for optimizer.name={others}; {settings.name} takes {instead}. "
        f"Drop it with optimizer.{key}=null."
    )


def refuse_idle_settings(recipe: Recipe) -> None:
    """Refuses a setting that would have no effect. Only new runs are checked, so a stored one goes on as it began."""
    for key, cause, remedy in _idle_settings(recipe):
        raise Refusal(f"{key} would have no effect, since {cause}. {remedy}.")
    for key in _ignored_options(recipe.optimizer):
        log.warning(_explain_ignored_option(recipe.optimizer, key))


def _idle_settings(recipe: Recipe) -> Iterator[tuple[str, str, str]]:
    objective, held_out = recipe.train.objective, recipe.data.eval
    # A stored recipe lists every section at its defaults, but it also names its objective.
    names_objective = "objective" in recipe.train.model_fields_set
    for name in unused_sections(dict(recipe), objective):
        if given := getattr(recipe, name).model_dump(exclude_unset=True, exclude_defaults=names_objective):
            wanted = "FILE.py:CLASS" if name == "objective" else name
            remedy = f"Set train.objective={wanted}, or drop it with {name}=null"
            yield f"{name}.{next(iter(given))}", f"train.objective is {objective}", remedy
    if isinstance(held_out, list) and len({1 if each.weight is None else each.weight for each in held_out} - {0}) > 1:
        yield "A weight in data.eval", "an evaluation takes each row once", "Drop the weights"
    if isinstance(settings := recipe.objective_settings, RewardedSection) and not settings.has_tools:
        for key in settings.model_dump(include=set(settings.tool_keywords), exclude_defaults=True):
            yield f"{objective}.{key}", "there are no tools", f"Set {objective}.tools, or drop it"
    sources = [*recipe.data.train, *(held_out if isinstance(held_out, list) else ())]
    if recipe.data.transform and sources and all(source.transform for source in sources):
        yield "data.transform", "each source has a transform of its own", "Call it from those, or drop it"
    if recipe.data.split_texts and recipe.data.join_texts:
        yield "data.split_texts", "texts are joined into blocks", "Set data.join_texts=false, or drop it"
    if objective in ("dpo", "orpo", "kto", "reward", "ppo", "grpo"):
        for key, value in recipe.data.model_dump(include={"targets", "join_texts"}, exclude_defaults=True).items():
            if not (objective in ("dpo", "orpo", "kto") and value in ("completions", "last_reply")):
                yield f"data.{key}", f"train.objective is {objective}", "Drop it"
    if "server" not in recipe.rollout.model_fields_set:
        for key in recipe.rollout.model_dump(exclude_defaults=True):
            yield f"rollout.{key}", "the ranks sample", "Set rollout.server, or drop it"
    if recipe.output.best_mode and "best" not in recipe.output.model_fields_set:
        yield "output.best_mode", "no best model is kept", "Set output.best, or drop it"
    if "hub" not in recipe.output.model_fields_set:
        for key in recipe.output.model_dump(include={"hub_public", "hub_best", "hub_replace"}, exclude_defaults=True):
            yield f"output.{key}", "nothing is uploaded", "Set output.hub, or drop it"
    grpo = recipe.objective_settings.model_dump(exclude_defaults=True) if objective == "grpo" else {}
    if "max_sampling_rounds" in grpo and "dynamic_sampling" not in grpo:
        yield "grpo.max_sampling_rounds", "a step samples only once", "Set grpo.dynamic_sampling=true, or drop it"
    for source in recipe.rewards:
        if source.label and not source.is_classifier:
            yield f"A label in {objective}.reward", f"{source.name} is a function", "Drop it: it is for a classifier"

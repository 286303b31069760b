"""Reading a recipe's settings from a YAML file, a run's folder and `key=value` words."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from plait.config.key_aliases import detect_trainer
from plait.config.loading import TOO_DEEP, TOO_LARGE, check_size, check_yaml, prefix_errors, read_text
from plait.distributed import environment
from plait.errors import Refusal
from plait.limits import DEPTH, SETTINGS_BYTES
from plait.config.recipe import Recipe
from plait.training.run.folder import RunFolder
from plait.config.validation import takes_text, validate

_DATA_ENDINGS = {".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow"}
KEYS_OF_CONFIGS = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "distributed_type"}
"""Those by which DeepSpeed's and Accelerate's are known."""
_CANNOT_BE_READ = "The recipe can't be read"
_ROOM_FOR_CHOICES = 4096


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        if ":" in node.value:
            return node.value
        return int(node.value) if node.value.isdecimal() else super().construct_yaml_int(node)


# PyYAML reads YAML 1.1, in which 1e-4 is text, 010 is 8 and 1:30:00 is 5400.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)


def read_recipe(base: Mapping[str, Any] | Path | None, words: Sequence[str] = ()) -> Recipe:
    """Later settings win."""
    given = _read_file(base) if isinstance(base, Path) else base or {}
    with prefix_errors(_CANNOT_BE_READ):
        check_size(words)
    overrides = list(map(_setting, words))
    settings: dict[str, Any] = {}
    with prefix_errors(_CANNOT_BE_READ):
        check_size(given)
        check_size([value for _, value in overrides])
        for key, value in given.items():
            _assign(settings, str(key), value)
    if isinstance(base, Path) and base.is_dir():
        for key in _outdated({key for key, _ in overrides}):
            section, name = key.split(".")
            (settings.get(section) or {}).pop(name, None)
        if isinstance(layout := settings.get("layout"), dict):
            # What a rule gave is chosen anew. A value that has been edited since is the user's.
            chosen = RunFolder(base).read_choices().items()
            settings["layout"] = {key: value for key, value in layout.items() if (f"layout.{key}", value) not in chosen}
    with prefix_errors(_CANNOT_BE_READ):
        for key, value in overrides:
            _assign(settings, key, value)
        check_size(settings)
    return validate(settings)


def check_storable(recipe: Recipe) -> None:
    """A run writes its recipe out in full, and must be able to read that again."""
    with prefix_errors("The recipe can't be stored with its run"):
        check_yaml(text := yaml.safe_dump(recipe.model_dump(), allow_unicode=True))
        if len(text.encode()) > SETTINGS_BYTES - _ROOM_FOR_CHOICES:
            raise Refusal(TOO_LARGE)


def _setting(word: str) -> tuple[str, Any]:
    key, is_setting, text = word.partition("=")
    if not is_setting or not key or key.startswith("-"):
        prompt = " A text to generate from goes after --prompt." * (" " in word)
        raise Refusal(f"{word!r} is not a setting. After the recipe, write key=value, such as train.steps=100.{prompt}")
    return key, _value(key, text)


def _outdated(given: set[str]) -> Iterator[str]:
    """The keys of a run's own recipe that held only for its last length, or for its last machines."""
    if given & {"train.steps", "train.epochs"}:
        yield from ("train.steps", "optimizer.reschedule")
    if environment.is_under_torchrun() or environment.slurm_task():
        yield "layout.data"


def find_run(folder: Path) -> RunFolder:
    if not (run := RunFolder(folder)).recipe.is_file():
        runs = (own for own in folder.absolute().parents[:2] if RunFolder(own).recipe.is_file())
        remedy = f"Give the run, {own}" if (own := next(runs, None)) else f"For a model, set model.name={folder}"
        raise Refusal(f"{folder} is not a run's folder: it has no {run.recipe.name}. {remedy}.")
    return run


def _read_file(path: Path) -> Mapping[str, Any]:
    if path.is_dir():
        return {**_read_file(find_run(path).recipe), "output.dir": str(path)}  # it may have been moved
    if not path.is_file():
        if path.suffix in (".yaml", ".yml"):
            raise Refusal(f"There is no recipe file {path}. Give a YAML file, or settings as key=value.")
        raise Refusal(f"There is no recipe file or run {path}. For a model, set model.name={path}.")
    if path.suffix in _DATA_ENDINGS:
        raise Refusal(f"{path} holds rows, and is not a recipe. Set data.train={path}, or data.eval to evaluate.")
    try:
        with prefix_errors(path):
            settings = _load(read_text(path))
    except Refusal:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Refusal(f"{path}{line}: {error.problem}. A recipe is YAML, indented with spaces.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise Refusal(f"{path} can't be read as YAML in UTF-8: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict | None):
        raise Refusal(f"{path} is not a recipe. It takes sections with keys, such as `model: {{name: gpt2}}`.")
    if KEYS_OF_CONFIGS.intersection(settings or ()):
        raise Refusal(f"{path} is another trainer's config. `plait convert {path}` turns it into a recipe.")
    if "model_type" in (settings or ()) and not detect_trainer(settings or ()):
        raise Refusal(f"{path} is a model's config, not a recipe. Give its folder, as model.name={path.parent}.")
    return settings or {}


def _value(key: str, text: str) -> Any:
    as_yaml = "\"'" if key in ("tokenizer.chat_template", "tokenizer.eos_token") else "[{\"'"
    is_plain_text = takes_text(key) and text not in ("", "null") and text[0] not in as_yaml
    try:
        with prefix_errors(key):
            return text if is_plain_text else _load(text)
    except Refusal:
        raise
    except (yaml.YAMLError, ValueError, OverflowError):
        raise Refusal(f"The value in {key}={text} isn't YAML. Close its brackets, and put globs in quotes.") from None


def _load(text: str) -> Any:
    check_yaml(text)
    return yaml.load(text, _Loader)


def _assign(settings: dict[str, Any], key: str, value: Any) -> None:
    if key.count(".") > DEPTH:
        raise Refusal(TOO_DEEP)
    first, _, rest = key.partition(".")
    if not rest and not (isinstance(value, Mapping) and value):
        settings[first] = {} if isinstance(value, Mapping) else value
        return
    if not isinstance(settings.get(first), dict):
        settings[first] = {}
    for inner, inner_value in [(rest, value)] if rest else value.items():
        _assign(settings[first], str(inner), inner_value)

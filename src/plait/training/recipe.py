"""The recipe: everything that one run needs. docs/recipe.md describes each key."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from plait.errors import Refusal, nearest
from plait.layout import Layout
from plait.training.durations import seconds_of


def _from_path(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _absolute(path: str) -> str:
    """A stored recipe must mean the same from any working folder."""
    return str(Path(path).expanduser().absolute())


def _absolute_if_folder(name: str) -> str:
    return _absolute(name) if Path(name).expanduser().exists() else name


def _file_and_function(reference: str) -> str:
    file, _, function = reference.rpartition(":")
    if not file or not function.isidentifier():
        raise ValueError("input should be a Python file and the name of a function in it, as FILE:FUNCTION")
    return f"{_absolute(file)}:{function}"


def _as_list(value: Any) -> Any:
    return (
        []
        if value is None
        else [value]
        if isinstance(value, str)
        else list(value)
        if isinstance(value, tuple)
        else value
    )


def _whole_or_share(value: float) -> float:
    if value >= 1 and value % 1:
        raise ValueError("input should be a whole number of steps, or a share below 1")
    return int(value) if value % 1 == 0 else value


def _duration(value: Any) -> Any:
    seconds_of(value if type(value) in (int, float, str) else 0)
    return value


def _steps_or_duration(value: Any) -> Any:
    if value is None or value == "never":
        return None
    try:
        return value if type(value) is int and value > 0 else _duration(value if type(value) is str else 0)
    except ValueError:
        raise ValueError("input should be a number of steps from 1, a duration such as 30m, or never") from None


Duration = Annotated[int | float | str, BeforeValidator(_duration)]
Every = Annotated[int | str | None, BeforeValidator(_steps_or_duration)]
Text = Annotated[str, BeforeValidator(_from_path), Field(min_length=1)]
File = Annotated[Text, AfterValidator(_absolute)]
Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["fp32", "bf16", "fp16", "fp64"]


def _setting(default: Any, example: str) -> Any:
    return Field(default, examples=[example])


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class ModelSection(Section):
    name: Annotated[Text, AfterValidator(_absolute_if_folder)] = _setting(..., "distilbert/distilgpt2")
    revision: Text | None = _setting(None, "main")
    trust_remote_code: bool = _setting(False, "true")
    config: dict[str, Any] = _setting({}, "{attn_pdrop: 0}")
    pretrained: bool = _setting(True, "false")
    freeze: Annotated[list[str], BeforeValidator(_as_list)] = _setting([], "[transformer.wte.weight]")
    plan: Annotated[Text, AfterValidator(_file_and_function)] | None = _setting(None, "plan.py:edit")


class DataSection(Section):
    train: File | None = _setting(None, "train.jsonl")
    eval: File | None = _setting(None, "eval.jsonl")
    max_length: Annotated[int, Field(ge=2)] | None = _setting(None, "1024")
    overlong: Literal["cut", "drop", "error"] = _setting("cut", "drop")
    shuffle: bool = _setting(True, "false")


class LayoutSection(Section):
    data: int | None = _setting(None, "2")
    zero: int | None = _setting(None, "3")
    replicas: int = _setting(1, "2")
    tensor: int = _setting(1, "2")
    tensor_mode: str = _setting("1d", "2d")
    tensor_depth: int = _setting(1, "2")
    sequence_parallel: bool = _setting(False, "true")
    pipeline: int = _setting(1, "2")
    pipeline_schedule: str = _setting("1f1b", "zero-bubble")
    recompute: float | None = _setting(None, "0.5")
    micro_batch_tokens: int | None = _setting(None, "2048")

    def as_layout(self) -> Layout:
        return Layout(**self.model_dump())


class TrainSection(Section):
    batch_size: Count = _setting(8, "8")
    steps: Count | None = _setting(None, "100")
    epochs: Annotated[Amount, Field(gt=0)] = _setting(1.0, "3")
    precision: Precision | None = _setting(None, "bf16")
    clip: Amount = _setting(1.0, "1.0")
    seed: int = _setting(0, "0")
    eval_every: Count | None = _setting(None, "100")
    time_limit: Duration | None = _setting(None, "3h50m")
    hang_timeout: Duration = _setting("10m", "10m")
    device: Literal["cpu", "cuda"] | None = _setting(None, "cpu")


class OptimizerSection(Section):
    name: Literal["adamw", "adam", "sgd"] = _setting("adamw", "adamw")
    lr: Amount = _setting(2e-5, "2e-5")
    betas: Annotated[list[Share], BeforeValidator(_as_list), Field(min_length=2, max_length=2)] = _setting(
        [0.9, 0.999], "[0.9, 0.95]"
    )
    eps: Amount = _setting(1e-8, "1e-8")
    momentum: Share = _setting(0.0, "0.9")
    weight_decay: Amount = _setting(0.0, "0.1")
    schedule: Literal["cosine", "linear", "constant", "wsd"] = _setting("cosine", "linear")
    warmup: Annotated[Amount, AfterValidator(_whole_or_share)] = _setting(0, "100")
    min_lr: Amount = _setting(0.0, "1e-6")
    reschedule: bool = _setting(False, "true")


class OutputSection(Section):
    dir: File | None = _setting(None, "runs/first")
    save_every: Every = _setting("30m", "30m")
    keep: Count = _setting(2, "2")
    export_every: Every = _setting(None, "1000")
    dtype: Annotated[Precision, BeforeValidator(lambda name: _DTYPE_NAMES.get(str(name), name))] | None = _setting(
        None, "bf16"
    )


_DTYPE_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}


class Recipe(Section):
    model: ModelSection
    data: DataSection
    layout: LayoutSection
    train: TrainSection
    optimizer: OptimizerSection
    output: OutputSection


_SECTIONS: dict[str, Any] = {name: field.annotation for name, field in Recipe.model_fields.items()}
_KEYS = {f"{name}.{key}": field for name, section in _SECTIONS.items() for key, field in section.model_fields.items()}


def takes_text(key: str) -> bool:
    """Whether a key's value is a name or a path, in which `007` is no number."""

    def is_text(annotation: Any) -> bool:
        return annotation is str or any(is_text(inner) for inner in get_args(annotation)[:1])

    return key in _KEYS and key != "model.config" and is_text(_KEYS[key].annotation)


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
    return recipe


def _explain(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"][:2]))
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        if "." not in key and isinstance(problem["input"], dict) and problem["input"]:
            key += f".{next(iter(problem['input']))}"
        same_name = [known for known in _KEYS if known.endswith("." + key.rpartition(".")[2])]
        return f"{key} is not a key of a recipe. Did you mean {nearest(key, same_name or _KEYS)}?"
    if key in _SECTIONS:
        first = next(known for known in _KEYS if known.startswith(f"{key}."))
        return f"{key} is a section, not a key. Set its keys, such as {_example(first)}."
    if problem["type"] == "missing":
        return f"{key} is required. Set it, such as {_example(key)}."
    reason = problem["msg"].removeprefix("Value error, ")
    return f"{key} is {str(problem['input'])[:80]!r}: {reason[0].lower()}{reason[1:]}. Try {_example(key)}."


def _example(key: str) -> str:
    return f"{key}={(_KEYS[key].examples or [''])[0]}"

"""The recipe: everything that one run needs. docs/recipe.md describes each key."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    PlainSerializer,
    Tag,
    TypeAdapter,
    ValidationError,
)

from plait.config.layout import Layout
from plait.config.lora import Lora
from plait.errors import Refusal
from plait.config.values import (
    Amount,
    ColumnNames,
    Count,
    Day,
    Duration,
    Every,
    File,
    Name,
    Names,
    Positive,
    Precision,
    Share,
    Steps,
    SwitchOrStep,
    Text,
    absolute_if_folder,
    absolute_unless_on_hub,
    as_list,
    file_and_function,
    is_code_reference,
    template_or_file,
    variables,
    whole_or_share,
)

OBJECTIVES = ("sft", "dpo", "reward", "ppo", "grpo")


def idle_sections(objective: str) -> list[str]:
    """Those of the other objectives."""
    used = objective if objective in OBJECTIVES else "objective"
    return [name for name in (*OBJECTIVES[1:], "objective") if name != used]


def _setting(default: Any, example: str) -> Any:
    return Field(default, examples=[example])


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class OpenSection(Section):
    """Its keys are checked by whoever gets them."""

    model_config = ConfigDict(extra="allow")


class LoraSection(Section):
    rank: Count | None = _setting(None, "8")
    alpha: Count | Positive | None = _setting(None, "16")
    targets: Annotated[Names, Field(min_length=1)] | None = _setting(None, "[q_proj, v_proj]")
    dropout: Share | None = _setting(None, "0.05")
    train_also: Names | None = _setting(None, "[lm_head]")
    adapter: Name | None = _setting(None, "runs/first/model")
    train_tokens: Annotated[list[Text], BeforeValidator(as_list)] | None = _setting(None, "[<call>, </call>]")

    def with_defaults(self) -> "LoraSection":
        """An adapter that is continued has settings of its own."""
        return self if self.adapter else LoraSection(**asdict(Lora.of(self.model_dump()).with_defaults()))


def _switched(value: Any) -> Any:
    return {} if value is True else None if value is False else value


class ModelSection(Section):
    name: Name = _setting(..., "distilbert/distilgpt2")
    revision: Text | None = _setting(None, "main")
    trust_remote_code: bool = _setting(False, "true")
    config: dict[str, Any] = _setting({}, "{attn_pdrop: 0}")
    pretrained: bool | Literal["partly"] = _setting(True, "false")
    freeze: Names = _setting([], "[transformer.wte.weight]")
    lora: Annotated[LoraSection | None, BeforeValidator(_switched)] = _setting(None, "{rank: 8}")
    plan: Annotated[Text, AfterValidator(file_and_function)] | None = _setting(None, "plan.py:edit")


class TokenizerSection(Section):
    name: Name | None = _setting(None, "openai-community/gpt2")
    add_tokens: Annotated[list[Text], BeforeValidator(as_list)] = _setting([], "[<call>, </call>]")
    eos_token: Text | None = _setting(None, "</s>")
    chat_template: Annotated[Text, AfterValidator(template_or_file)] | None = _setting(None, "template.jinja")
    template_kwargs: Annotated[dict[str, JsonValue], BeforeValidator(variables)] = _setting(
        {}, "{enable_thinking: false}"
    )


class DataSource(Section):
    path: Annotated[Text, AfterValidator(absolute_unless_on_hub)] | Annotated[list[File], Field(min_length=1)]
    config: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    weight: Amount | None = None
    columns: ColumnNames = {}


def _as_sources(key: str) -> BeforeValidator:
    """One source or a list of them, of which any may be just its `key`."""

    def listed(value: Any) -> Any:
        sources = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return [source if isinstance(source, Mapping) else {key: source} for source in sources]

    return BeforeValidator(listed)


def _as_typed(sources: list[DataSource]) -> Any:
    settings = [source.model_dump(exclude_defaults=True) for source in sources]
    short = [own["path"] if len(own) == 1 and isinstance(own["path"], str) else own for own in settings]
    return short[0] if len(short) == 1 and isinstance(short[0], str) else short or None


def _kind_of_eval(value: Any) -> str:
    is_number = isinstance(value, int | float) or (isinstance(value, str) and re.fullmatch(r"\d*\.\d+|\d+", value))
    return "share" if is_number else "sources"


DataSources = Annotated[list[DataSource], _as_sources("path"), PlainSerializer(_as_typed)]
_Share = Annotated[float, BeforeValidator(float), Field(gt=0, lt=1)]
_Evaluation = Annotated[
    Annotated[DataSources, Tag("sources")] | Annotated[_Share, Tag("share")], Discriminator(_kind_of_eval)
]


class DataSection(Section):
    train: DataSources = _setting([], "train.jsonl")
    eval: _Evaluation = _setting([], "eval.jsonl, or a share of data.train such as 0.05")
    columns: ColumnNames = _setting({}, "{prompt: question, completion: answer}")
    transform: Annotated[Text, AfterValidator(file_and_function)] | None = _setting(None, "rows.py:edit")
    max_length: Annotated[int, Field(ge=2)] | None = _setting(None, "1024")
    overlong: Literal["cut", "drop", "error"] = _setting("cut", "drop")
    shuffle: bool = _setting(True, "false")
    date: Day | None = _setting(None, "2026-01-31")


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
    offload: str = _setting("none", "optimizer")
    device_memory: int | str = _setting("all", "24GiB")
    micro_batch_tokens: int | None = _setting(None, "2048")

    def as_layout(self) -> Layout:
        return Layout(**self.model_dump())


def _objective(name: str) -> str:
    if name not in OBJECTIVES and ":" not in name:
        raise ValueError(f"input should be one of {', '.join(OBJECTIVES)}, or a class of yours as FILE.py:CLASS")
    return name if name in OBJECTIVES else file_and_function(name)


class TrainSection(Section):
    objective: Annotated[Text, AfterValidator(_objective)] = _setting("sft", "dpo")
    batch_size: Count = _setting(8, "8")
    steps: Count | None = _setting(None, "100")
    epochs: Positive = _setting(1.0, "3")
    precision: Precision | None = _setting(None, "bf16")
    clip: Amount = _setting(1.0, "1.0")
    seed: int = _setting(0, "0")
    skip_steps: Steps = _setting([], "[21]")
    accept_changes: bool = _setting(False, "true")
    eval_every: Count | None = _setting(None, "100")
    time_limit: Duration | None = _setting(None, "3h50m")
    hang_timeout: Duration = _setting("10m", "10m")
    device: Literal["cpu", "cuda"] | None = _setting(None, "cpu")
    profile: SwitchOrStep = _setting(False, "true")


class OptimizerSection(Section):
    name: Literal["adamw", "adam", "sgd"] = _setting("adamw", "adamw")
    lr: Amount = _setting(2e-5, "2e-5")
    betas: Annotated[list[Share], BeforeValidator(as_list), Field(min_length=2, max_length=2)] = _setting(
        [0.9, 0.999], "[0.9, 0.95]"
    )
    eps: Amount = _setting(1e-8, "1e-8")
    momentum: Share = _setting(0.0, "0.9")
    weight_decay: Amount = _setting(0.0, "0.1")
    schedule: Literal["cosine", "linear", "constant", "wsd"] = _setting("cosine", "linear")
    warmup: Annotated[Amount, AfterValidator(whole_or_share)] = _setting(0, "100")
    min_lr: Amount = _setting(0.0, "1e-6")
    reschedule: bool = _setting(True, "false")


class OutputSection(Section):
    dir: File | None = _setting(None, "runs/first")
    save_every: Every = _setting("30m", "30m")
    keep: Count = _setting(2, "2")
    export_every: Every = _setting(None, "1000")
    dtype: Annotated[Precision, BeforeValidator(lambda name: _DTYPE_NAMES.get(str(name), name))] | None = _setting(
        None, "bf16"
    )
    loggers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(as_list)] = _setting(
        ["tensorboard"], "[tensorboard,wandb]"
    )


_DTYPE_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}


class RewardSource(Section):
    name: Annotated[
        Text, AfterValidator(lambda name: (file_and_function if is_code_reference(name) else absolute_if_folder)(name))
    ]
    weight: Annotated[float, Field(allow_inf_nan=False)] = 1.0
    label: Text | None = None


RewardSources = Annotated[list[RewardSource], _as_sources("name")]


def reward_sources(value: Any) -> list[RewardSource]:
    try:
        return TypeAdapter(Annotated[RewardSources, Field(min_length=1)]).validate_python(value)
    except ValidationError:
        raise Refusal(f"{value!r} is no reward. Give a classifier, FILE.py:FUNCTION, or a list of them.") from None


class DPOSection(Section):
    beta: Positive = _setting(0.1, "0.1")
    loss_type: Literal["sigmoid", "hinge", "ipo"] = _setting("sigmoid", "ipo")


class RewardSection(Section):
    center_rewards_coefficient: Amount = _setting(0.0, "0.01")


class PPOSection(Section):
    reward: RewardSources = _setting([], "reward.py:score")
    epochs: Count = _setting(4, "4")
    beta: Amount = _setting(0.05, "0.05")
    num_mini_batches: Count = _setting(1, "2")
    cliprange: Positive = _setting(0.2, "0.2")
    cliprange_value: Positive = _setting(0.2, "0.2")
    vf_coef: Amount = _setting(0.1, "0.1")
    gamma: Annotated[Amount, Field(le=1)] = _setting(1.0, "1")
    lam: Annotated[Amount, Field(le=1)] = _setting(0.95, "0.95")


class GRPOSection(Section):
    reward: RewardSources = _setting([], "reward.py:score")
    group_size: Annotated[int, Field(ge=2)] = _setting(8, "8")
    beta: Amount = _setting(0.0, "0.04")
    num_iterations: Count = _setting(1, "2")
    epsilon: Positive = _setting(0.2, "0.2")
    epsilon_high: Positive | None = _setting(None, "0.28")
    scale_rewards: Literal["group", "batch", "none"] = _setting("group", "none")


class Recipe(Section):
    model: ModelSection
    tokenizer: TokenizerSection
    data: DataSection
    layout: LayoutSection
    train: TrainSection
    optimizer: OptimizerSection
    generate: OpenSection
    dpo: DPOSection
    reward: RewardSection
    ppo: PPOSection
    grpo: GRPOSection
    objective: OpenSection
    output: OutputSection

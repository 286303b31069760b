"""The recipe: the settings of one run, in sections. docs/recipe.md describes each key.

The sections of the built-in objectives are declared beside them, in `plait.training.objectives`.
"""

import re
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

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
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from plait.config.data_formats import Targets
from plait.config.layout import Layout
from plait.config.loading import EXPONENT_FORM
from plait.config.lora import Lora, parse_setting
from plait.config.optimizers import LISTED_OPTIONS, OPTIMIZERS, USERS_OPTIMIZER, OptimizerSpec
from plait.config.quantization import Quantize
from plait.config.reward_options import BUILT_IN_REWARDS, check_options
from plait.config.sample_prompts import SamplePromptEntries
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
    StepsOrEpochs,
    SwitchOrStep,
    Text,
    absolute_if_folder,
    absolute_unless_on_hub,
    as_list,
    file_and_function,
    is_code_reference,
    repository_name,
    template_or_file,
    template_variables,
    whole_or_share,
)
from plait.errors import Refusal

CodeReference = Annotated[Text, AfterValidator(file_and_function)]


def setting(default: Any, example: str) -> Any:
    """Declares a key of a section. A refusal of a bad value suggests the example."""
    return Field(default, examples=[example])


class Section(BaseModel):
    """A section of a recipe. It refuses unknown keys, and values of another type."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @field_validator("*", mode="before")
    @classmethod
    def _as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        """`null` empties a mapping. And in a dict from `yaml.safe_load`, `2e-4` is text."""
        kind = cls.model_fields[str(info.field_name)].annotation
        if value is None and get_origin(kind) is dict:
            return {}
        is_number = isinstance(value, str) and re.fullmatch(EXPONENT_FORM, value)
        return float(value) if is_number and _takes_float(kind) else value


def _takes_float(kind: Any) -> bool:
    return kind is float or any(map(_takes_float, get_args(kind)))


class OpenSection(Section):
    """A section that takes any key, and leaves the checks to the code that gets them."""

    model_config = ConfigDict(extra="allow")


def _section_for(declaration: type, annotations: Mapping[str, Any]) -> Any:
    """Makes a section with the fields, defaults and examples of a dataclass. `annotations` replace its own types."""
    keys: dict[str, Any] = {
        each.name: (annotations.get(each.name, each.type), setting(each.default, each.metadata["example"]))
        for each in fields(declaration)
    }
    return create_model(f"{declaration.__name__}Fields", __base__=Section, **keys)


def _parse_lora_setting(key: str, value: Any) -> Any:
    """A recipe is stored as YAML, so it holds lists where `Lora` has tuples, and absolute paths."""
    value = parse_setting(key, value)
    if key == "adapter" and value:
        return absolute_if_folder(value)
    return list(value) if isinstance(value, tuple) else value


_LayoutFields: Any = _section_for(Layout, {})
_LoraFields: Any = _section_for(
    Lora,
    {
        each.name: Annotated[
            list[str] | None if each.type == tuple[str, ...] | None else each.type,
            BeforeValidator(partial(_parse_lora_setting, each.name)),
        ]
        for each in fields(Lora)
    },
)


class LoraSection(_LoraFields):
    """Its keys are the fields of `Lora`."""

    def with_defaults(self) -> "LoraSection":
        """Fills in the defaults, unless an adapter is continued, which has settings of its own."""
        return self if self.adapter else LoraSection(**asdict(Lora.of(self.model_dump()).with_defaults()))


def _section_from_bool(value: Any) -> Any:
    return {} if value is True else None if value is False else value


def _quantize_from_text(value: Any) -> Any:
    name = value if isinstance(value, list | dict) else str(value).lower()
    return None if name in ("none", "false") else name


class ModelSection(Section):
    name: Name = setting(..., "distilbert/distilgpt2")
    revision: Text | None = setting(None, "main")
    trust_remote_code: bool = setting(False, "true")
    config: dict[str, Any] = setting({}, "{attn_pdrop: 0}")
    pretrained: bool | Literal["partly"] = setting(True, "false")
    freeze: Names = setting([], "[transformer.wte.weight]")
    train_vision: bool = setting(False, "true")
    quantize: Annotated[Quantize | None, BeforeValidator(_quantize_from_text)] = setting(None, "nf4")
    moe_router_bias_update_rate: Amount = setting(0.0, "0.001")
    lora: Annotated[LoraSection | None, BeforeValidator(_section_from_bool)] = setting(None, "{rank: 8}")
    plan: Annotated[Text, AfterValidator(file_and_function)] | None = setting(None, "plan.py:edit")


class TokenizerSection(Section):
    name: Name | None = setting(None, "openai-community/gpt2")
    add_tokens: Annotated[list[Text], BeforeValidator(as_list)] = setting([], "[<call>, </call>]")
    eos_token: Text | None = setting(None, "</s>")
    chat_template: Annotated[Text, AfterValidator(template_or_file)] | None = setting(None, "chatml")
    template_kwargs: Annotated[dict[str, JsonValue], BeforeValidator(template_variables)] = setting(
        {}, "{enable_thinking: false}"
    )


class DataSource(Section):
    path: Annotated[Text, AfterValidator(absolute_unless_on_hub)] | Annotated[list[File], Field(min_length=1)]
    config: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    data_files: Annotated[list[Text], BeforeValidator(as_list)] = []
    weight: Amount | None = None
    label: Text | None = None
    columns: ColumnNames = {}
    transform: Annotated[Text, AfterValidator(file_and_function)] | None = None


def _as_sources(key: str) -> BeforeValidator:
    """Accepts one source or a list of them, and a bare value for a source that sets only `key`."""

    def listed(value: Any) -> Any:
        sources = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return [source if isinstance(source, Mapping) else {key: source} for source in sources]

    return BeforeValidator(listed)


def _shorten_sources(sources: list[DataSource]) -> Any:
    settings = [source.model_dump(exclude_defaults=True) for source in sources]
    short = [values["path"] if len(values) == 1 and isinstance(values["path"], str) else values for values in settings]
    return short[0] if len(short) == 1 and isinstance(short[0], str) else short or None


def _eval_kind(value: Any) -> str:
    is_number = isinstance(value, int | float) or (isinstance(value, str) and re.fullmatch(r"\d*\.\d+|\d+", value))
    return "share" if is_number else "sources"


def _share_or_rows(value: float) -> float:
    if value >= 1 and (value == 1 or value % 1):
        raise ValueError("input should be a share below 1, or a whole number of rows above 1")
    return value


DataSources = Annotated[list[DataSource], _as_sources("path"), PlainSerializer(_shorten_sources)]
_Share = Annotated[float, BeforeValidator(float), Field(gt=0, lt=2**53), AfterValidator(_share_or_rows)]
_Evaluation = Annotated[
    Annotated[DataSources, Tag("sources")] | Annotated[_Share, Tag("share")], Discriminator(_eval_kind)
]


class DataSection(Section):
    train: DataSources = setting([], "train.jsonl")
    eval: _Evaluation = setting([], "eval.jsonl, or a share of data.train such as 0.05")
    columns: ColumnNames = setting({}, "{prompt: question, completion: answer}")
    transform: Annotated[Text, AfterValidator(file_and_function)] | None = setting(None, "rows.py:edit")
    max_length: Annotated[int, Field(ge=2)] | None = setting(None, "1024")
    min_length: Count | None = setting(None, "16")
    overlong: Literal["cut", "drop", "error"] = setting("cut", "drop")
    targets: Targets = setting("replies", "all")
    join_texts: bool = setting(True, "false")
    split_texts: bool = setting(False, "true")
    deduplicate: bool = setting(False, "true")
    shuffle: bool = setting(True, "false")
    streaming: bool = setting(False, "true")
    skip_bad_rows: bool = setting(False, "true")
    image_processor: dict[str, JsonValue] = setting({}, "{max_pixels: 401408}")
    date: Day | None = setting(None, "2026-01-31")


class LayoutSection(_LayoutFields):
    """Its keys are the fields of `Layout`."""

    def as_layout(self) -> Layout:
        return Layout(**self.model_dump())


def _check_objective(name: str, info: ValidationInfo) -> str:
    """The validation's context lists the built-in objectives."""
    if ":" in name:
        return file_and_function(name)
    if info.context and name not in info.context:
        raise ValueError(f"input should be one of {', '.join(info.context)}, or a class of yours as FILE.py:CLASS")
    return name


class TrainSection(Section):
    objective: Annotated[Text, AfterValidator(_check_objective)] = setting("sft", "dpo")
    batch_size: Count = setting(8, "8")
    batch_tokens: Count | None = setting(None, "65536")
    steps: Count | None = setting(None, "100")
    epochs: Positive = setting(1.0, "3")
    precision: Precision | None = setting(None, "bf16")
    clip: Amount = setting(1.0, "1.0")
    seed: int = setting(0, "0")
    skip_steps: Steps = setting([], "[21]")
    accept_changes: bool = setting(False, "true")
    eval_every: StepsOrEpochs = setting(None, "100")
    eval_on_start: bool = setting(True, "false")
    sample_prompts: SamplePromptEntries = setting([], "prompts.txt")
    patience: Count | None = setting(None, "3")
    callbacks: Annotated[list[CodeReference], BeforeValidator(as_list)] = setting([], "[hooks.py:Notify]")
    time_limit: Duration | None = setting(None, "3h50m")
    hang_timeout: Duration = setting("10m", "10m")
    device: Literal["cpu", "cuda"] | None = setting(None, "cpu")
    profile: SwitchOrStep = setting(False, "true")

    @property
    def chooses_batch_size(self) -> bool:
        return bool(self.batch_tokens) and "batch_size" not in self.model_fields_set

    def fit_batch_size(self, row_tokens: float) -> None:
        """Sets `batch_size` to the rows that hold `batch_tokens` on average, unless it is given."""
        if self.batch_tokens and self.chooses_batch_size:
            self.batch_size = max(1, round(self.batch_tokens / max(1, row_tokens)))


def _check_optimizer_name(name: str) -> str:
    if ":" in name or is_code_reference(name):
        return file_and_function(name)
    if name not in OPTIMIZERS:
        raise ValueError(f"input should be {', '.join(OPTIMIZERS)}, or a function of yours as FILE.py:FUNCTION")
    return name


class OptimizerGroup(Section):
    parameters: Annotated[list[Text], BeforeValidator(as_list), Field(min_length=1)]
    lr: Amount | None = None
    weight_decay: Amount | None = None


_Betas = Annotated[list[Share], BeforeValidator(as_list), Field(min_length=2, max_length=2)]
_Groups = Annotated[
    list[OptimizerGroup], BeforeValidator(lambda value: [value] if isinstance(value, Mapping) else as_list(value))
]


class OptimizerSection(Section):
    name: Annotated[Text, AfterValidator(_check_optimizer_name)] = setting("adamw", "adamw")
    lr: Amount = setting(2e-5, "2e-5")
    betas: _Betas | None = setting(None, "[0.9, 0.95]")
    eps: Amount | None = setting(None, "1e-8")
    momentum: Share | None = setting(None, "0.9")
    weight_decay: Amount = setting(0.0, "0.1")
    groups: _Groups = setting([], "[{parameters: ['*.lora_B.*'], lr: 1e-3}]")
    schedule: Literal["cosine", "linear", "constant", "wsd", "inverse_sqrt"] = setting("cosine", "linear")
    warmup: Annotated[Amount, AfterValidator(whole_or_share)] = setting(0, "100")
    warmup_from_zero: bool = setting(False, "true")
    min_lr: Amount = setting(0.0, "1e-6")
    reschedule: bool = setting(True, "false")

    @model_validator(mode="after")
    def _fill_in_options(self) -> Self:
        """An option that the optimizer doesn't take is `None`, unless it was given to some purpose."""
        for key, listed in LISTED_OPTIONS.items():
            if (value := getattr(self, key)) is None or (key not in self.spec.options and value == listed):
                vars(self)[key] = copy(self.spec.options.get(key))
        return self

    @property
    def spec(self) -> OptimizerSpec:
        """For a user's function this is only a guess, which `plait.training.optim.optimizer_spec` improves."""
        return OPTIMIZERS.get(self.name) or replace(USERS_OPTIMIZER, class_name=self.name)

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for the optimizer, besides `lr`."""
        given = {key: value for key in self.spec.options if (value := getattr(self, key)) is not None}
        return {key: tuple(value) if isinstance(value, list) else value for key, value in given.items()}

    def named(self, name: str) -> "OptimizerSection":
        """Returns these rates and this schedule for another optimizer, with that one's own options."""
        return self.model_validate(self.model_dump(exclude=set(LISTED_OPTIONS)) | {"name": name})

    def with_lr(self, lr: float) -> "OptimizerSection":
        """Returns the settings with another `lr`, to which the groups' rates keep their ratios."""
        factor = lr / (self.lr or max((group.lr or 0 for group in self.groups), default=0) or 1)
        groups = [group.model_copy(update={"lr": group.lr and group.lr * factor}) for group in self.groups]
        return self.model_copy(update={"lr": lr, "groups": groups})


class RolloutSection(Section):
    server: Text | None = setting(None, "http://localhost:8000")
    overlap: bool = setting(True, "false")
    timeout: Duration = setting("10m", "30m")
    folder: File | None = setting(None, "/dev/shm")
    patch_mib: Positive = setting(256.0, "64")
    max_logprob_difference: Positive = setting(0.2, "0.5")
    vllm_importance_sampling_correction: bool = setting(True, "false")
    vllm_importance_sampling_mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = (
        setting("token_truncate", "sequence_mask")
    )
    vllm_importance_sampling_clip_max: Positive | None = setting(3.0, "2")
    vllm_importance_sampling_clip_min: Positive | None = setting(None, "0.5")


def _of_evaluation(metric: str) -> str:
    """`plait eval` prints the names without their prefix, and transformers takes them so."""
    return metric if metric.startswith("eval_") else f"eval_{metric.removeprefix('eval/')}"


class OutputSection(Section):
    dir: File | None = setting(None, "runs/first")
    save_every: Every = setting("30m", "30m")
    keep: Count = setting(2, "2")
    best: Annotated[Text, AfterValidator(_of_evaluation)] | None = setting(None, "eval_loss")
    best_mode: Literal["min", "max"] | None = setting(None, "max")
    export_every: Every = setting(None, "1000")
    dtype: Annotated[Precision, BeforeValidator(lambda name: _DTYPE_NAMES.get(str(name), name))] | None = setting(
        None, "bf16"
    )
    loggers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(as_list)] = setting(
        ["tensorboard"], "[tensorboard,wandb]"
    )
    hub: Annotated[Text, AfterValidator(repository_name)] | None = setting(None, "me/my-model")
    hub_public: bool = setting(False, "true")
    hub_best: bool = setting(False, "true")
    hub_replace: bool = setting(False, "true")


_DTYPE_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}


def _check_reward_name(name: str) -> str:
    if is_code_reference(name):
        return file_and_function(name)
    # A file or a folder of data mustn't hide a built-in reward, but a classifier's folder has always been one.
    is_built_in = name in BUILT_IN_REWARDS and not any(Path(name).glob("*config.json"))
    return name if is_built_in else absolute_if_folder(name)


class RewardSource(OpenSection):
    """Its further keys are the options of a built-in reward."""

    name: Annotated[Text, AfterValidator(_check_reward_name)]
    weight: Annotated[float, Field(allow_inf_nan=False)] = 1.0
    label: Text | None = None

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        check_options(self.name, self.model_extra or {})
        return self

    @property
    def is_built_in(self) -> bool:
        return self.name in BUILT_IN_REWARDS

    @property
    def is_classifier(self) -> bool:
        return not (self.is_built_in or is_code_reference(self.name))


RewardSources = Annotated[list[RewardSource], _as_sources("name")]


def reward_sources(value: Any) -> list[RewardSource]:
    """Parses the rewards that an objective passes to `setup.rollouts`."""
    try:
        return TypeAdapter(Annotated[RewardSources, Field(min_length=1)]).validate_python(value)
    except ValidationError as error:
        raise Refusal(
            f"{value!r} is no reward: {error.errors()[0]['msg'].removeprefix('Value error, ')}. "
            "Give a classifier, FILE.py:FUNCTION, a built-in reward, or a list of them."
        ) from None


class ToolsSection(Section):
    """The keys that let a model call tools between its replies."""

    tools: Annotated[list[CodeReference], BeforeValidator(as_list)] = setting([], "tools.py:search")
    environment: CodeReference | None = setting(None, "game.py:Game")
    max_turns: Count | None = setting(None, "4")
    tool_timeout: Duration = setting("60s", "60s")
    tool_concurrency: Count = setting(64, "64")

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def tool_keywords(self) -> dict[str, Any]:
        """The keywords for `setup.rollouts`."""
        return {key: getattr(self, key) for key in ToolsSection.model_fields}


class RewardedSection(ToolsSection):
    """The base of the sections of objectives that learn from rewards. `reward` is required for the one in use."""

    reward: RewardSources = setting([], "reward.py:score")


class Recipe(Section):
    """Besides these sections, a recipe that `RecipeSchema` has validated has one for each built-in objective."""

    model_config = ConfigDict(extra="allow")

    model: ModelSection
    tokenizer: TokenizerSection
    data: DataSection
    layout: LayoutSection
    train: TrainSection
    optimizer: OptimizerSection
    generate: OpenSection
    rollout: RolloutSection
    objective: OpenSection
    """The settings of a user's objective."""
    output: OutputSection

    @property
    def objective_settings(self) -> Section:
        """The section of the objective that `train.objective` names."""
        name = self.train.objective
        return self.objective if ":" in name else (self.model_extra or {}).get(name, Section())

    @property
    def rewards(self) -> list[RewardSource]:
        """The rewards of the built-in objective that is in use, if it has any."""
        return settings.reward if isinstance(settings := self.objective_settings, RewardedSection) else []


def unused_sections(sections: Iterable[str], objective: str) -> list[str]:
    """Returns those of a recipe's `sections` that belong to other objectives than `objective`."""
    of_objectives = [name for name in sections if name == "objective" or name not in Recipe.model_fields]
    return [name for name in of_objectives if name != ("objective" if ":" in objective else objective)]

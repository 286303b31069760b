"""The options of the built-in rewards, which a recipe names without a file. docs/rewards.md describes them."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from plait.config.values import Count, Text


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is no regular expression: {error}") from None
    return pattern


_Pattern = Annotated[Text, AfterValidator(_check_pattern)]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class AnswerOptions(Options):
    column: Text | None = None
    decimal_comma: bool | None = None


class ExactMatchOptions(AnswerOptions):
    pattern: _Pattern | None = None
    ignore_case: bool = False


class RegexOptions(Options):
    pattern: _Pattern


class OverlongOptions(Options):
    max_completion_len: Count
    soft_punish_cache: Annotated[int, Field(ge=0)]

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.soft_punish_cache > self.max_completion_len:
            raise ValueError("soft_punish_cache is above max_completion_len")
        return self


BUILT_IN_REWARDS: dict[str, type[Options]] = {
    "math_answer": AnswerOptions,
    "exact_match": ExactMatchOptions,
    "regex": RegexOptions,
    "think_format": Options,
    "soft_overlong": OverlongOptions,
}


def check_options(name: str, given: dict[str, Any]) -> None:
    """Raises a `ValueError` unless the reward `name` takes these options. Only a built-in one takes any."""
    options = BUILT_IN_REWARDS.get(name, Options)
    try:
        options.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        key, reason = "".join(map(str, problem["loc"][:1]))[:80], problem["msg"].removeprefix("Value error, ")
        cause = {"extra_forbidden": f"has no option {key}", "missing": f"needs the option {key}"}.get(
            problem["type"], f"refuses {key or 'its options'}: {reason}"
        )
        takes = f". It takes {', '.join(options.model_fields)}" if options.model_fields else ""
        raise ValueError(f"the reward {name[:200]} {cause}{takes}") from None

"""The settings of LoRA. They are declared here once, for `Engine(lora=...)` and for a recipe's `model.lora`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from math import isfinite
from os import PathLike, fspath
from typing import Any, Self

from plait.errors import Refusal, did_you_mean

ALL_LINEAR = "all-linear"
PEFT_DEFAULT = "peft-default"
"""The layers that peft adapts in a model of that type when it is given none."""

_PEFT_ALIASES = {
    "r": "rank",
    "modules_to_save": "train_also",
    "target_modules": "targets",
    "trainable_token_indices": "train_tokens",
    "use_dora": "dora",
    "use_rslora": "rslora",
}


def _setting(takes: str, example: str, is_valid: Callable[[Any], object]) -> Any:
    return field(default=None, metadata={"takes": takes, "example": example, "is_valid": is_valid})


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and isfinite(value)


def _is_flag(value: Any) -> bool:
    return type(value) is bool


def _are_names(value: Any) -> bool:
    return isinstance(value, str | list | tuple) and all(isinstance(name, str) for name in value)


@dataclass(frozen=True)
class Lora:
    """A setting that is `None` comes from the `adapter` that is continued, or else has its default."""

    rank: int | None = _setting("a whole number from 1, such as 8", "8", lambda rank: type(rank) is int and rank > 0)
    alpha: int | float | None = _setting(
        "a number above 0, such as 16", "16", lambda alpha: _is_number(alpha) and alpha > 0
    )
    targets: tuple[str, ...] | None = _setting(
        f"{ALL_LINEAR}, or names such as [q_proj, v_proj]",
        "[q_proj, v_proj]",
        lambda names: _are_names(names) and names,
    )
    dropout: float | None = _setting(
        "a share from 0 to below 1, such as 0.05", "0.05", lambda share: _is_number(share) and 0 <= share < 1
    )
    train_also: tuple[str, ...] | None = _setting("names of modules, such as [lm_head]", "[lm_head]", _are_names)
    adapter: str | None = _setting(
        "an adapter's folder or hub name", "runs/first/model", lambda name: isinstance(name, str | PathLike) and name
    )
    train_tokens: tuple[str, ...] | None = _setting(
        "tokens, such as [<call>, </call>], or [] for none",
        "[<call>, </call>]",
        lambda tokens: _are_names(tokens) and all(tokens) and tokens != "",
    )
    """The tokens whose rows in the embeddings and the head train. `None` means the new and untrained special tokens."""
    experts: bool | None = _setting("true or false", "false", _is_flag)
    """`False` keeps `targets` from reaching a mixture's stacked experts, and its routers that are no linear layers."""
    as_peft: bool | None = _setting("true or false", "true", _is_flag)
    """Whether `targets` is read as peft reads `target_modules`, which skips missing names, and some types' experts."""
    dora: bool | None = _setting("true or false", "true", _is_flag)
    """Whether each output's weights get a trained magnitude, so that the update only turns them (DoRA)."""
    rslora: bool | None = _setting("true or false", "true", _is_flag)
    """Whether the update is scaled by `alpha / sqrt(rank)` (rank-stabilized LoRA), and not by `alpha / rank`."""

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Checks a mapping of settings, and refuses unknown keys and bad values."""
        if not isinstance(settings, Mapping):
            raise Refusal(f"lora is a {type(settings).__name__}; pass its settings, such as lora={{'rank': 8}}.")
        for key in settings.keys() - _FIELDS:
            alias = _PEFT_ALIASES.get(key, str(key).removeprefix("lora_"))
            guess = did_you_mean(alias, _FIELDS, "model.lora.") or f" Those are {', '.join(_FIELDS)}."
            raise Refusal(f"model.lora.{key} is not a setting of LoRA.{guess}")
        parsed = {}
        for key, value in settings.items():
            try:
                parsed[key] = parse_setting(key, value)
            except ValueError as error:
                raise Refusal(f"model.lora.{key} is {value!r}; {error}.") from None
        return cls(**parsed)

    def with_defaults(self) -> "Lora":
        rank = self.rank or 8
        return replace(
            self,
            rank=rank,
            alpha=self.alpha or 2 * rank,
            targets=self.targets or (ALL_LINEAR,),
            dropout=self.dropout or 0.0,
            train_also=self.train_also or (),
            dora=bool(self.dora),
            rslora=bool(self.rslora),
        )


_FIELDS = {setting.name: setting for setting in fields(Lora)}


def parse_setting(key: str, value: Any) -> Any:
    """Returns a value as the field `key` of `Lora` holds it, or raises a `ValueError` that says what it takes."""
    if value is None:
        return None
    setting = _FIELDS[key]
    if not setting.metadata["is_valid"](value):
        raise ValueError(f"it takes {setting.metadata['takes']}")
    if setting.type == tuple[str, ...] | None:
        return (value,) if isinstance(value, str) else tuple(value)
    return fspath(value) if isinstance(value, PathLike) else value

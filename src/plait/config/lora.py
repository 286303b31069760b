"""The settings of LoRA, as a recipe or an engine is given them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from math import isfinite
from os import PathLike, fspath
from typing import Any, Self

from plait.errors import Refusal, did_you_mean

ALL_LINEAR = "all-linear"

_NAMES_IN_PEFT = {
    "r": "rank",
    "modules_to_save": "train_also",
    "target_modules": "targets",
    "trainable_token_indices": "train_tokens",
}


@dataclass(frozen=True)
class Lora:
    """What is `None` comes from the `adapter` that is continued, or else has its default."""

    rank: int | None = None
    alpha: float | None = None
    targets: tuple[str, ...] | None = None
    dropout: float | None = None
    train_also: tuple[str, ...] | None = None
    adapter: str | None = None
    train_tokens: tuple[str, ...] | None = None
    """Whose rows of the embeddings and the head train. `None` stays: it stands for the new and untrained marks."""

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        if not isinstance(settings, Mapping):
            raise Refusal(f"lora is a {type(settings).__name__}; pass its settings, such as lora={{'rank': 8}}.")
        known = [field.name for field in fields(cls)]
        for key in settings.keys() - known:
            own = _NAMES_IN_PEFT.get(key, str(key).removeprefix("lora_"))
            guess = did_you_mean(own, known, "model.lora.") or f" Those are {', '.join(known)}."
            raise Refusal(f"model.lora.{key} is not a setting of LoRA.{guess}")
        given = {key: value for key, value in settings.items() if value is not None}
        for key, value in given.items():
            is_valid, wanted = _CHECKS[key]
            if not is_valid(value):
                raise Refusal(f"model.lora.{key} is {value!r}; it takes {wanted}.")
        for key in given.keys() & {"targets", "train_also", "train_tokens"}:
            given[key] = (given[key],) if isinstance(given[key], str) else tuple(given[key])
        return cls(**given | ({"adapter": fspath(given["adapter"])} if "adapter" in given else {}))

    def with_defaults(self) -> "Lora":
        rank = self.rank or 8
        return replace(
            self,
            rank=rank,
            alpha=self.alpha or 2 * rank,
            targets=self.targets or (ALL_LINEAR,),
            dropout=self.dropout or 0.0,
            train_also=self.train_also or (),
        )


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and isfinite(value)


def _are_names(value: Any) -> bool:
    return isinstance(value, str | list | tuple) and all(isinstance(name, str) for name in value)


_CHECKS = {
    "rank": (lambda value: type(value) is int and value > 0, "a whole number from 1, such as 8"),
    "alpha": (lambda value: _is_number(value) and value > 0, "a number above 0, such as 16"),
    "targets": (lambda value: _are_names(value) and value, f"{ALL_LINEAR}, or names such as [q_proj, v_proj]"),
    "dropout": (lambda value: _is_number(value) and 0 <= value < 1, "a share from 0 to below 1, such as 0.05"),
    "train_also": (_are_names, "names of modules, such as [lm_head]"),
    "adapter": (lambda value: isinstance(value, str | PathLike) and value, "an adapter's folder or hub name"),
    "train_tokens": (_are_names, "tokens, such as [<call>, </call>], or [] for none"),
}

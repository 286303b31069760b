"""Noticing gradients that go to a user's own modules, of which the engine trains copies."""

import weakref
from collections.abc import Callable, Iterable

import torch

from plait import compat
from plait.errors import Refusal


class UserParamGuard:
    """It keeps none of them alive."""

    def __init__(self, parameters: Iterable[torch.Tensor], complaint: str) -> None:
        self._parameters, self._complaint = [weakref.ref(parameter) for parameter in parameters], complaint

    def watch(self) -> Callable[[], None]:
        """Returns a check that no gradient has reached them since."""
        before = self._edits()

        def check() -> None:
            if any(now not in (None, then) for now, then in zip(self._edits(), before, strict=True)):
                raise Refusal(self._complaint)

        return check

    def _edits(self) -> list[int | None]:
        gradients = (getattr(parameter(), "grad", None) for parameter in self._parameters)
        return [None if gradient is None else compat.tensor_version(gradient) for gradient in gradients]

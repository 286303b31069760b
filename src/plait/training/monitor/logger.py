"""What a dashboard's logger does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any


class Logger(ABC):
    """`metrics.jsonl` is the truth, and a logger makes its curves agree with that as it opens."""

    @abstractmethod
    def log(self, metrics: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def close(self, has_failed: bool) -> None: ...

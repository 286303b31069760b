"""Reads the completions that a report shows: those of a run's first step and of its last."""

import json
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from plait.training.monitor.redaction import redact_completion, redact_prompt

_PER_STEP = 4
_LONGEST_TEXT = 3000


class Sample(NamedTuple):
    """Its texts are redacted, and the row's columns are left out, since a report is meant to be shared."""

    step: int
    prompt: str
    completion: str
    reward: float | None
    rewards: dict[str, float | None]


def read_samples(file: Path, recipe: Mapping[str, Any]) -> list[Sample]:
    if not file.is_file():
        return []
    with file.open("rb") as lines:
        start = list(islice(lines, 2 * _PER_STEP))
        end = deque(start, maxlen=2 * _PER_STEP)
        end.extend(lines)
    first, last = _parse(start, recipe), _parse(end, recipe)
    first = [own for own in first if own.step == first[0].step][:_PER_STEP]
    return first + [own for own in last if own.step == last[-1].step and own not in first][-_PER_STEP:]


def _parse(lines: Iterable[bytes], recipe: Mapping[str, Any]) -> list[Sample]:
    """Skips damaged lines, such as one that is being written."""
    samples = []
    for line in lines:
        with suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            own = json.loads(line)
            rewards = {name: _number(score) for name, score in own.get("rewards", {}).items()}
            results = [each["content"] for each in own.get("completion_messages", ()) if each["role"] == "tool"]
            completion = redact_completion(str(own["completion"]), results, recipe)
            texts = _shorten(redact_prompt(str(own["prompt"]), recipe)), _shorten(completion)
            samples.append(Sample(int(own["step"]), *texts, _number(own.get("reward")), rewards))
    return samples


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _shorten(text: str) -> str:
    """Keeps both ends, since a prompt ends in its question and a completion in its answer."""
    half = _LONGEST_TEXT // 2
    left_out = len(text) - _LONGEST_TEXT
    return text if left_out <= 0 else f"{text[:half]}\n… ({left_out:,} more characters) …\n{text[-half:]}"

"""Reads `samples.jsonl` back for the report and the dashboards. It has rollouts, and `train.sample_prompts`' lines."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from plait.training.monitor.redaction import redact_completion, redact_prompt

PROMPT_NUMBER = "sample_prompt"
"""Only the completions of `train.sample_prompts` have this key, which counts the prompts from 0."""

_MARK = f'"{PROMPT_NUMBER}"'.encode()
_ROLLOUTS_PER_STEP = 4
_LONGEST_TEXT = 3000
_DAMAGED = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)


class Sample(NamedTuple):
    """Its texts are redacted, and the row's columns are left out, since it is meant to be shared."""

    step: int
    prompt: str
    completion: str
    reward: float | None
    rewards: dict[str, float | None]
    number: int | None
    """Its prompt's place in `train.sample_prompts`, or `None` for a rollout."""


def read_rollouts(file: Path, recipe: Mapping[str, Any]) -> list[Sample]:
    """Returns some rollouts of a run's first step and of its last."""
    if not file.is_file():
        return []
    with file.open("rb") as stream:
        lines = (line for line in stream if _step_of_prompt(line) is None)
        start = list(islice(lines, 2 * _ROLLOUTS_PER_STEP))
        end = deque(start, maxlen=2 * _ROLLOUTS_PER_STEP)
        end.extend(lines)
    first, last = list(_parse(start, recipe)), list(_parse(end, recipe))
    first = [own for own in first if own.step == first[0].step][:_ROLLOUTS_PER_STEP]
    return first + [own for own in last if own.step == last[-1].step and own not in first][-_ROLLOUTS_PER_STEP:]


class PromptSamples:
    """The completions of `train.sample_prompts` by step, in a file that may still grow."""

    def __init__(self, file: Path, recipe: Mapping[str, Any]) -> None:
        self._file, self._recipe, self._read_bytes = file, recipe, 0
        self._offsets = defaultdict[int, list[int]](list)

    def steps(self) -> list[int]:
        self._read_on()
        return sorted(self._offsets)

    def count(self, step: int) -> int:
        self._read_on()
        return len(self._offsets.get(step, ()))

    def of(self, step: int, most: int | None = None) -> list[Sample]:
        if not self.count(step):
            return []
        with self._file.open("rb") as stream:
            lines = [(stream.seek(offset), stream.readline())[1] for offset in self._offsets[step][:most]]
        return list(_parse(lines, self._recipe))

    def _read_on(self) -> None:
        if not self._file.is_file():
            return
        with self._file.open("rb") as stream:
            stream.seek(self._read_bytes)
            for line in stream:
                if not line.endswith(b"\n"):  # it is being written
                    return
                if (step := _step_of_prompt(line)) is not None:
                    self._offsets[step].append(self._read_bytes)
                self._read_bytes += len(line)


def _step_of_prompt(line: bytes) -> int | None:
    """Returns `None` for a rollout, most often without having to parse it."""
    with suppress(*_DAMAGED):
        if _MARK in line and PROMPT_NUMBER in (own := json.loads(line)):
            return int(own["step"])
    return None


def _parse(lines: Iterable[bytes], recipe: Mapping[str, Any]) -> Iterator[Sample]:
    """Skips damaged lines, such as one that is being written."""
    for line in lines:
        with suppress(*_DAMAGED):
            own = json.loads(line)
            rewards = {name: _number(score) for name, score in own.get("rewards", {}).items()}
            results = [each["content"] for each in own.get("completion_messages", ()) if each["role"] == "tool"]
            completion = redact_completion(str(own["completion"]), results, recipe)
            texts = _shorten(redact_prompt(str(own["prompt"]), recipe)), _shorten(completion)
            number = int(own[PROMPT_NUMBER]) if PROMPT_NUMBER in own else None
            yield Sample(int(own["step"]), *texts, _number(own.get("reward")), rewards, number)


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _shorten(text: str) -> str:
    """Keeps both ends, since a prompt ends in its question and a completion in its answer."""
    half = _LONGEST_TEXT // 2
    left_out = len(text) - _LONGEST_TEXT
    return text if left_out <= 0 else f"{text[:half]}\n… ({left_out:,} more characters) …\n{text[-half:]}"

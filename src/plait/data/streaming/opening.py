"""Opens the sources of a stream on rank 0: at their beginning, or where a checkpoint has left them."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from plait.data.streaming.mix import Mix, MixConfig
from plait.data.streaming.shards import Identity
from plait.data.streaming.source import SourceConfig, SourceStream
from plait.data.streaming.survey import Survey
from plait.data.streaming.windows import Position, Windows


class Resumption(NamedTuple):
    """A checkpoint's position, and what to do if the data isn't as it was."""

    position: str
    note: Callable[[str], None]
    """It gets a change that the run goes on after."""
    accept: Callable[[str], None]
    """It gets one that takes the user's consent, and raises an error without that."""
    refusal: Callable[[str], Exception]

    @property
    def has_images(self) -> bool:
        return bool(json.loads(self.position)["has_images"])


class Opened(NamedTuple):
    mix: Mix
    surveys: list[Survey]
    identities: list[Identity]

    def describe(self) -> dict[str, Any]:
        """Return the part of a checkpoint's position that no step changes. Its keys are those of stored runs."""
        sources = self.mix.config.sources
        return {
            "has_images": sources[0].worker.processor is not None,
            "weights": [own.weight for own in sources],
            "surveys": [own.to_json() for own in self.surveys],
            "identities": self.identities,
        }


def begin(sources: list[SourceConfig]) -> Opened:
    streams = [SourceStream(own) for own in sources]
    surveys = [stream.survey() for stream in streams]
    return Opened(Mix(MixConfig.of(sources, surveys), streams), surveys, [own.shards.identity() for own in sources])


def resume(sources: list[SourceConfig], resumption: Resumption) -> Opened:
    saved, identities = json.loads(resumption.position), [own.shards.identity() for own in sources]
    if saved["weights"] != [own.weight for own in sources]:
        raise resumption.refusal("data.train has other sources or weights than it had")
    each = zip(sources, saved["mix"]["sources"], map(Identity._make, saved["identities"]), identities, strict=True)
    streams = [_resume_source(*own, resumption) for own in each]
    surveys = list(map(Survey.from_json, saved["surveys"]))
    return Opened(Mix(MixConfig.of(sources, surveys), streams, saved["mix"]), surveys, identities)


def _resume_source(
    config: SourceConfig, start: Position, was: Identity, now: Identity, resumption: Resumption
) -> SourceStream:
    place, accept = config.source.place, resumption.accept
    if was.content != now.content:
        window = Windows.after_change(config.shards, config.key, start["window"])
        what = f"{place} is no longer at the `revision` {was.commit}" if was.commit else f"{place} has changed"
        if window["pass"] == start["window"]["pass"]:
            accept(f"{what}, so that going on may leave out or repeat some rows")
            return SourceStream(config, start | {"window": window})
        accept(f"{what}, so that going on begins its next epoch")
        return SourceStream(config, start | {"window": window, "group": 0, "used": 0})
    if was.times != now.times:  # a requeued job may have staged its own copy, and nobody is there to consent
        resumption.note(f"the files of {place} have other times of modification, though the same sizes and samples")
    if not (stream := SourceStream(config, start)).has_same_tokens:
        accept(f"the rows of {place} give other tokens or have other pictures than they did")
    return stream

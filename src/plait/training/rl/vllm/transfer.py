"""Brings patch files into a vLLM server, through its weight-transfer API. Only rank 0 does this."""

import re
import shutil
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from secrets import token_hex

from plait.errors import list_some
from plait.training.rl.vllm.client import Client, ServerError
from plait.training.rl.vllm.patches import PatchWriter, encode, patch_path

_RESETS, _SECONDS_BETWEEN_RESETS = 10, 0.5


class Transfer:
    """The server applies files by consecutive version numbers, which only ever rise.

    So the newest is noted in its label for the weights, where a later run finds it.
    """

    def __init__(self, client: Client, folder: Path, most_bytes: int) -> None:
        self._client, self._folder = client, folder
        self._owner, self._version = token_hex(4), 0
        self._arrivals: Arrivals | None = None
        shutil.rmtree(folder, ignore_errors=True)  # a killed run leaves it behind
        folder.mkdir(parents=True)
        self.writer = PatchWriter(folder, most_bytes)

    def apply(self) -> int:
        """Has the server load what `writer` has written, and checks that it has. Returns the number of bytes.

        If this fails the server stays paused, so that nobody samples from half-changed weights.
        """
        client, (markers, patches, keys) = self._client, self.writer.take()
        if not keys:
            return 0
        size = sum(file.stat().st_size for file in (*markers, *patches))
        if self._arrivals:
            self.check_label()
        client.post("/pause")
        if not self._arrivals:
            self._take_over()
        for file in (*markers, *patches):
            self._version += 1
            file.rename(patch_path(self._folder, self._version))
        client.post("/update_weight_version", new_version=f"{self._label}-loading")
        client.post("/start_weight_update")
        marked, patched = self._load(self._version - len(patches)), self._load(self._version)
        self._arrivals = self._arrivals or Arrivals(keys, marked, patched)
        if missing := self._arrivals.missing(keys, marked, patched):
            raise client.error(
                f"hasn't taken all the weights: its checksums show no change for {list_some(missing, 3)}. "
                "Restart it, and resume the run."
            )
        client.post("/finish_weight_update", weight_version=self._label)
        self._reset_prefix_cache()
        client.post("/resume")
        for file in self._folder.iterdir():
            file.unlink()
        return size

    def check_label(self) -> None:
        if self._client.get("/weight_info")["weight_version"] != self._label:
            raise self._client.error(
                "no longer has this run's weights: it was restarted, or another run is using it. "
                "Resume the run on a server of its own."
            )

    def close(self) -> None:
        self.writer.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _label(self) -> str:
        return f"plait-{self._owner}-{self._version}"

    def _take_over(self) -> None:
        """The server starts again from its checkpoint, and replays all versions. An earlier run's are empty files."""
        client = self._client
        if earlier := re.fullmatch(r"plait-\w+-(\d+)(-loading)?", client.get("/weight_info")["weight_version"]):
            self._version = int(earlier[1])
            if earlier[2]:
                with suppress(ServerError):  # it fails unless that run's update is still open, and ends it either way
                    client.post("/finish_weight_update")
        for version in range(1, self._version + 1):
            patch_path(self._folder, version).write_bytes(encode({}))
        client.post("/init_weight_transfer_engine", init_info={"patch_dir": str(self._folder), "base_version": 0})

    def _load(self, version: int) -> dict[str, str]:
        """Returns the checksums of the server's parameters at that version."""
        try:
            self._client.post("/update_weights", update_info={"version": version})
        except ServerError as error:
            if error.status is None:
                raise
            raise ServerError(
                f"{error} It must be able to read {self._folder} under that path (see rollout.folder), and must have "
                "been started from a checkpoint with this model's keys, shapes and dtypes."
            ) from None
        checksums: dict[str, str] = self._client.post("/weight_checker", action="checksum")["checksums"]
        return checksums

    def _reset_prefix_cache(self) -> None:
        """It fails while blocks are still being offloaded."""
        for _ in range(_RESETS):
            if self._client.post("/reset_prefix_cache")["success"]:
                return
            time.sleep(_SECONDS_BETWEEN_RESETS)
        raise self._client.error("doesn't clear its prefix cache, which the old weights have filled. Restart it.")


Place = tuple[str, ...]


def _split(name: str) -> tuple[Place, Place]:
    """Returns a tensor's list of blocks, and its place from the block's number on.

    Outside the blocks the first is empty, and the place has the module and the tensor after an empty number.
    """
    parts = name.split(".")
    start = next((index for index, part in enumerate(parts) if part.isdigit()), None)
    return ((), ("", *parts[-2:])) if start is None else (tuple(parts[:start]), tuple(parts[start:]))


def _shared(one: Place, other: Place) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))


def _changed(before: Mapping[str, str], after: Mapping[str, str]) -> set[str]:
    return {name for name, checksum in after.items() if before.get(name) != checksum}


def _name(worker_and_name: str) -> str:
    """The server's keys are like `dp0:pp0:pcp0:tp1:model.norm.weight`."""
    return worker_and_name.rpartition(":")[2]


class Arrivals:
    """Tells from a server's checksums whether each tensor that was sent has reached one of its parameters.

    vLLM renames, fuses and shards parameters, so plait can't compute their checksums. It can tell which must change,
    from the first transfer, which has all the model's keys.
    """

    def __init__(self, keys: Collection[str], before: Mapping[str, str], after: Mapping[str, str]) -> None:
        # A tower that gets no weights may have the same places as the language model.
        in_use = {(), *(_split(_name(own))[0] for own in _changed(before, after))}
        blocks = defaultdict[str, set[Place]](set)
        for stack, place in (_split(_name(own)) for own in after):
            if stack in in_use:
                blocks[place[0]].add(place)
        ours = {_split(key)[1] for key in keys}
        self._places: dict[str, set[Place]] = {}
        """For each key, the server's parameters that may hold it."""
        for key in keys:
            place = _split(key)[1]
            block = blocks[place[0]]
            if place in block:
                self._places[key] = {place}
            elif place[0] and (fused_or_renamed := block - ours):
                most = max(_shared(place, own) for own in fused_or_renamed)
                self._places[key] = {own for own in fused_or_renamed if _shared(place, own) == most}
            else:
                self._places[key] = block

    def missing(self, keys: Collection[str], before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
        """Returns those of `keys` that have changed no parameter, or all if one of the server's replicas has none."""
        changed = _changed(before, after)
        if {own.partition(":")[0] for own in changed} != {own.partition(":")[0] for own in after}:
            return list(keys)
        places = {_split(_name(own))[1] for own in changed}
        return [key for key in keys if places.isdisjoint(self._places[key])]

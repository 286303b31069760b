"""What a checkpoint of format 1 holds besides its large tensors. docs/checkpoints.md describes it."""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import Any

import torch

from plait.engine.checkpoint.folder import DamagedCheckpoint
from plait.engine.checkpoint.storage import SliceReader
from plait.engine.export.metadata import ExportMetadata, read_files, write_files
from plait.errors import Refusal
from plait.names import unwrapped

STATE_FILE = "state.pt"
MODEL_FOLDER = "description/model"
_TOKENIZER_FOLDER = "description/tokenizer"


def weight_key(name: str) -> str:
    return f"model/{name}"


def state_key(name: str, key: str) -> str:
    return f"optimizer/{key}/{name}"


@dataclass(frozen=True)
class CheckpointState:
    """The contents of `state.pt`. The fields' names are its keys, and so part of the format."""

    weights: list[str]
    dtypes: dict[str, torch.dtype]
    repeats: dict[str, list[str]]
    random: dict[str, Any]
    training: dict[str, Any] | None
    """The optimizer's and the loss scaler's state, or `None` from a frozen engine."""
    extra: Any
    base: str | None
    """The digest of the files in which the weights under an adapter were left."""

    @classmethod
    def read(cls, folder: Path) -> "CheckpointState":
        try:
            return cls(**unpack((folder / STATE_FILE).read_bytes()))
        except (pickle.UnpicklingError, FileNotFoundError):
            raise DamagedCheckpoint(
                folder, f"{STATE_FILE} isn't plain data, and plait runs no code from files"
            ) from None

    def write(self, folder: Path, metadata: ExportMetadata) -> list[Path]:
        (folder / STATE_FILE).write_bytes(pack(vars(self)))
        write_files(folder / MODEL_FOLDER, metadata.files)
        write_files(folder / _TOKENIZER_FOLDER, metadata.tokenizer_files)
        return [folder / STATE_FILE, *filter(Path.is_file, folder.glob("description/**/*"))]

    def export_metadata(self, folder: Path) -> ExportMetadata:
        files, tokenizer_files = (read_files(folder / inner) for inner in (MODEL_FOLDER, _TOKENIZER_FOLDER))
        return ExportMetadata(self.dtypes, self.repeats, files, tokenizer_files)


def migrate_to_wrapper(state: CheckpointState, stored: SliceReader, names: Iterable[str]) -> CheckpointState:
    """Give a checkpoint of the text model alone the `names` that its tensors have in the wrapper."""
    own = {unwrapped(name): name for name in names}
    renamed = {name: own.get(unwrapped(name), name) for name in state.weights}
    stored.rename(lambda key: f"{key.rpartition('/')[0]}/{renamed.get(name := key.rpartition('/')[2], name)}")
    if training := state.training:
        parameters = {renamed[name]: saved for name, saved in training["parameters"].items() if name in renamed}
        training = training | {"parameters": parameters}
    return replace(state, weights=list(renamed.values()), training=training)


def pack(value: Any) -> bytes:
    torch.save(value, file := BytesIO())
    return file.getvalue()


def unpack(packed: bytes) -> Any:
    return torch.load(BytesIO(packed), map_location="cpu", weights_only=True)


def plain_copy(what: str, value: Any) -> Any:
    """Return `value` as loading would return it, or refuse it if it isn't plain data."""
    try:
        return unpack(pack(value))
    except (pickle.PickleError, AttributeError, TypeError):
        raise Refusal(
            f"{what} can't be saved, since loading it would run code. It may hold tensors, Python's own numbers, text "
            "and None, in lists, tuples and dicts. Convert anything else, as .tolist() does numpy's values."
        ) from None

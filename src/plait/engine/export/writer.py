"""What every export shares: it is written aside and moved in at the end, so that a failure loses nothing."""

import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from statistics import mode
from typing import Any, ClassVar, NamedTuple

import torch

from plait.engine.export import tokenizer_files
from plait.engine.export.description import ONLY_MERGED, ExportMetadata, write_files
from plait.engine.export.tensor_file import TensorFile
from plait.errors import PlaitError, Refusal
from plait.models.adapters import ADAPTER_CONFIG
from plait.models.classifier import SCORE_WEIGHT
from plait.models.low_rank import base_weight_name
from plait.models.precision import kept_in_fp32
from plait.models.tree import find_blocks
from plait.names import enclosing

EXTRAS_FILE = "extras.safetensors"
"""Extra heads, and tensors that a plan's replacements added."""

_STAGING = ".export-"


class ExportTarget(NamedTuple):
    folder: Path
    dtype: torch.dtype | None
    merge: bool = False


def group_by_block(names: Iterable[str], model: Any | None) -> list[list[str]]:
    """A conversion or a merge may need several tensors at once, but never from two blocks."""
    blocks = find_blocks(model) if model is not None else []
    groups: dict[str | None, list[str]] = {}
    for name in names:
        groups.setdefault(enclosing(name, blocks) if blocks else base_weight_name(name), []).append(name)
    return list(groups.values())


def remove_leftovers(folder: Path) -> None:
    """Those of exports that were killed."""
    for staging in folder.glob(f"{_STAGING}*"):
        shutil.rmtree(staging)


class ExportWriter(ABC):
    marker: ClassVar[str]
    """The file that tells loaders what a folder holds."""
    outdated: ClassVar[tuple[str, ...]] = ()
    """Globs of an earlier export's files, which a loader might take in place of this one's."""

    def __init__(self, description: ExportMetadata, target: ExportTarget, stack: ExitStack, model: Any) -> None:
        """`model` is the stock one on the meta device, if there is one."""
        self._description, self._folder, self._dtype = description, target.folder, target.dtype
        self._labels = description.labels
        floating = [dtype for dtype in description.dtypes.values() if dtype.is_floating_point]
        self._in_fp32 = kept_in_fp32(model, target.dtype or mode(floating or [torch.float32]))
        self._refuse_foreign()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._staging = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_STAGING, dir=self._folder)))
        self._extras = TensorFile(self._staging / EXTRAS_FILE)

    @abstractmethod
    def wants(self, name: str) -> bool: ...

    @abstractmethod
    def _add_own(self, tensors: dict[str, torch.Tensor]) -> None: ...

    @abstractmethod
    def _finish_own(self) -> None: ...

    def add(self, tensors: dict[str, torch.Tensor]) -> None:
        """Whole tensors by their names in the table, one of `group_by_block` at a time."""
        own = {}
        for name, tensor in tensors.items():
            if self._labels and name == f"heads.{SCORE_WEIGHT}":
                own[SCORE_WEIGHT] = tensor
            elif base_weight_name(name) in self._description.dtypes:
                own[name] = tensor
            else:
                self._extras.add(name, tensor)
        self._add_own(own)

    def finish(self) -> None:
        self._finish_own()
        if self._extras.blanks:
            self._extras.finish()
        outdated = [*self.outdated, EXTRAS_FILE]
        if not tokenizer_files._keeps_tokenizer(self._folder, self._description):
            write_files(self._staging, self._description.tokenizer_files)
            outdated += tokenizer_files.TOKENIZER_GLOBS
        written = {file.relative_to(self._staging) for file in self._staging.rglob("*") if file.is_file()}
        for name in sorted(written, key=lambda name: name.name == self.marker):
            (self._folder / name).parent.mkdir(exist_ok=True)
            (self._staging / name).replace(self._folder / name)
        for pattern in outdated:
            for file in self._folder.glob(pattern):
                if file.relative_to(self._folder) not in written:
                    file.unlink()

    def _weights_file(self, name: str) -> TensorFile:
        return TensorFile(self._staging / name, tokenizer_files._tokenizer_digest(self._description.tokenizer_files))

    def _cast(self, name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """To `dtype`, unless the user has asked for another, or transformers keeps it in fp32."""
        if not tensor.is_floating_point():
            return tensor
        cast = tensor.to(torch.float32 if name in self._in_fp32 else self._dtype or dtype)
        if tensor.isnan().any():
            raise PlaitError(f"{name} holds NaN, so nothing was exported. Check the optimizer's settings.")
        if cast.isinf().count_nonzero() > tensor.isinf().count_nonzero():
            raise PlaitError(
                f"{name} is too large for {cast.dtype}, so nothing was exported. Export with the dtype bf16 or fp32."
            )
        return cast

    def _refuse_foreign(self) -> None:
        folder, config = self._folder, self._folder / "config.json"
        if folder.is_file() or (config.exists() and b'"model_type"' not in config.read_bytes()):
            raise Refusal(f"{folder} holds something other than a model. Export to a new or empty folder.")
        # A model that can only be merged takes the place of the adapter that an earlier export has made of it.
        replaced = (self.marker, ADAPTER_CONFIG) if ONLY_MERGED in self._description.files else (self.marker,)
        for marker, kind in ((config.name, "a whole model"), (ADAPTER_CONFIG, "an adapter")):
            if marker not in replaced and (folder / marker).exists():
                raise Refusal(f"{folder} holds {kind}, which loaders would mix up with this. Export to a new folder.")

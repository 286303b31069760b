"""Writing a model's or an adapter's folder. Files are staged and moved in at the end, so a failure loses nothing."""

import hashlib
import json
import logging
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import mode
from typing import Any, ClassVar, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from plait.engine.export.metadata import KEYS, ONLY_MERGED, TRANSPOSED, ExportMetadata, Files, write_files
from plait.engine.export.tensor_file import TensorFile
from plait.errors import PlaitError, Refusal
from plait.kernels.fp64 import at_least_fp32
from plait.models.adapter_layout import to_peft
from plait.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, KEY_PREFIX, Adapters
from plait.models.classifier import SCORE_WEIGHT, classifier_names, classifies_text_alone, text_classifier_config
from plait.models.config import PROCESSOR_FILES, PROCESSOR_TEMPLATE, has_tokenizer, open_tokenizer
from plait.models.dora import with_magnitudes
from plait.models.files import StoredTensor
from plait.models.lora_layers import MAGNITUDES, TOKEN_ROWS, base_weight_name, in_weight_order, lora_names
from plait.models.precision import kept_in_fp32
from plait.models.quantization.saved import BASE_QUANTIZATION
from plait.models.structure import find_blocks
from plait.models.weights import KeyMapping
from plait.names import enclosing, parent

log = logging.getLogger("plait")

TOKENIZER_GLOBS = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
"""The tokenizer files that transformers reads. One that is left behind would mix with the new ones."""


def _tokenizer_digest(files: Files) -> dict[str, str]:
    """Return an entry for a weights file's header, by which a later export knows these files as plait's."""
    digest = hashlib.sha256()
    for name in sorted(name for name in files if any(map(Path(name).match, TOKENIZER_GLOBS))):
        digest.update(files[name])
    return {"tokenizer_sha256": digest.hexdigest()}


def _keeps_tokenizer(folder: Path, metadata: ExportMetadata) -> bool:
    """Whether the tokenizer in `folder` stays. The user's own does, and that of an earlier export is replaced."""
    if metadata.is_tokenizer_given or not has_tokenizer(str(folder), None) or _is_of_an_export(folder):
        return False
    with tempfile.TemporaryDirectory(prefix="plait-") as own, suppress(Refusal):
        write_files(Path(own), metadata.files | metadata.tokenizer_files)
        ours, present = (open_tokenizer(str(each), None, False) for each in (own, folder))
        if ours is not None and present is not None and ours.get_vocab() != present.get_vocab():
            log.warning("%s keeps the tokenizer that it had, which isn't the model's. tokenizer= replaces it.", folder)
    return True


def _is_of_an_export(folder: Path) -> bool:
    files = {
        file.relative_to(folder).as_posix(): file.read_bytes() for glob in TOKENIZER_GLOBS for file in folder.glob(glob)
    }
    for file in folder.glob("*model*.safetensors"):
        with suppress(SafetensorError), safe_open(file, "pt") as weights:
            return _tokenizer_digest(files).items() <= (weights.metadata() or {}).items()
    return False


EXTRAS_FILE = "extras.safetensors"
"""Extra heads, and tensors that a plan's replacements added."""

_STAGING = ".export-"


class ExportTarget(NamedTuple):
    folder: Path
    dtype: torch.dtype | None
    merge: bool = False


def group_by_block(names: Iterable[str], model: Any | None) -> list[list[str]]:
    """Group names by block. A key conversion or a merge may need several tensors at once, but never of two blocks."""
    blocks = find_blocks(model) if model is not None else []
    groups: dict[str | None, list[str]] = {}
    for name in names:
        groups.setdefault(enclosing(name, blocks) if blocks else base_weight_name(name), []).append(name)
    return list(groups.values())


def with_adapter(model: Any, adapters: Adapters | None, name: str, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    """Return a tensor with its adapter merged in, whose own tensors must be among `tensors` too."""
    layer = parent(name)
    if adapters is None:
        return tensors[name]
    if name == f"{layer}.weight" and (tokens := adapters.rows.get(layer)):
        rows = tensors[f"{layer}.{TOKEN_ROWS}"]
        return tensors[name].to(rows.dtype).index_copy(0, torch.tensor(tokens), rows)
    adapted = layer if name == f"{layer}.weight" and layer in adapters.layers else name
    if adapted != layer and name not in adapters.parameters:
        return tensors[name]
    down, up = (tensors[own] for own in lora_names(name))
    change = (up @ down).to(at_least_fp32(tensors[name].dtype)).mul_(adapters.scale(adapted))
    module = model.get_submodule(layer)
    merged = tensors[name] + in_weight_order(module, change)
    return with_magnitudes(module, merged, tensors[f"{layer}.{MAGNITUDES}"]) if adapters.config.use_dora else merged


def in_stored_order(key: str, tensor: torch.Tensor, transposed: dict[str, list[int]]) -> torch.Tensor:
    return tensor.mT if key in transposed and [*tensor.shape] != transposed[key] else tensor


def remove_leftovers(folder: Path) -> None:
    """Delete the staging folders of exports that were killed."""
    for staging in folder.glob(f"{_STAGING}*"):
        shutil.rmtree(staging)


class ExportWriter(ABC):
    """What all exports share: staging, casting, extra heads and the tokenizer."""

    marker: ClassVar[str]
    """The file that tells loaders what a folder holds."""
    outdated: ClassVar[tuple[str, ...]] = ()
    """Globs of an earlier export's files, which a loader might take in place of this one's."""

    def __init__(self, metadata: ExportMetadata, target: ExportTarget, stack: ExitStack, model: Any) -> None:
        """`model` is the Hugging Face model on the meta device, if there is one."""
        self._metadata, self._folder, self._dtype = metadata, target.folder, target.dtype
        self._labels = metadata.labels
        floating = [dtype for dtype in metadata.dtypes.values() if dtype.is_floating_point]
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
        """Write whole tensors, named as in the table. Each call takes one group of `group_by_block`."""
        own = {}
        for name, tensor in tensors.items():
            if self._labels and name == f"heads.{SCORE_WEIGHT}":
                own[SCORE_WEIGHT] = tensor
            elif base_weight_name(name) in self._metadata.dtypes:
                own[name] = tensor
            else:
                self._extras.add(name, tensor)
        self._add_own(own)

    def finish(self) -> None:
        self._finish_own()
        if self._extras.meta_tensors:
            self._extras.finish()
        outdated = [*self.outdated, EXTRAS_FILE, BASE_QUANTIZATION]
        files, settings = self._metadata.tokenizer_files, set(PROCESSOR_FILES) - {PROCESSOR_TEMPLATE}
        if not _keeps_tokenizer(self._folder, self._metadata):
            write_files(self._staging, files)
            # A processor has two forms of files, and one that is left behind may win over the new one.
            outdated += [*TOKENIZER_GLOBS, PROCESSOR_TEMPLATE, *(settings if settings & files.keys() else ())]
        elif not any((self._folder / name).exists() for name in settings):
            write_files(self._staging, {name: files[name] for name in settings & files.keys()})
        written = {file.relative_to(self._staging) for file in self._staging.rglob("*") if file.is_file()}
        for name in sorted(written, key=lambda name: name.name == self.marker):
            (self._folder / name).parent.mkdir(exist_ok=True)
            (self._staging / name).replace(self._folder / name)
        for pattern in outdated:
            for file in self._folder.glob(pattern):
                if file.relative_to(self._folder) not in written:
                    file.unlink()

    def _weights_file(self, name: str) -> TensorFile:
        return TensorFile(self._staging / name, _tokenizer_digest(self._metadata.tokenizer_files))

    def _cast(self, name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Cast to `dtype`, unless the user has asked for another, or transformers keeps it in fp32."""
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
        replaced = (self.marker, ADAPTER_CONFIG) if ONLY_MERGED in self._metadata.files else (self.marker,)
        for marker, kind in ((config.name, "a whole model"), (ADAPTER_CONFIG, "an adapter")):
            if marker not in replaced and (folder / marker).exists():
                raise Refusal(f"{folder} holds {kind}, which loaders would mix up with this. Export to a new folder.")


_FILE_BYTES = 2 * 2**30


class ModelWriter(ExportWriter):
    """Writes a whole model for `from_pretrained`. `model`, on the meta device, knows the keys of its weight files."""

    marker = "config.json"
    outdated = ("model.safetensors*", "model-*-of-*.safetensors", ADAPTER_CONFIG, ADAPTER_WEIGHTS)

    def __init__(
        self,
        metadata: ExportMetadata,
        target: ExportTarget,
        stack: ExitStack,
        model: Any,
        merged: Adapters | None,
        untrained: list[StoredTensor],
    ) -> None:
        super().__init__(metadata, target, stack, model)
        self._model, self._merged, self._dtypes = model, merged, metadata.dtypes
        self._files = [self._weights_file("0")]
        self._untrained = untrained
        self._unwanted: set[str] = set()
        self._mapping = KeyMapping(model, metadata.keys) if isinstance(model, PreTrainedModel) else None
        self._text_names: dict[str, str] = {}
        """The names in a classifier that has only the wrapper's text model."""
        if self._labels:
            names = classifier_names(model, self._labels)
            self._unwanted = self._dtypes.keys() - names
            if self._mapping and classifies_text_alone(model):
                self._text_names, self._untrained = names, []
            elif self._mapping:
                kept = (key for key, name in self._mapping.names.items() if name not in self._unwanted)
                self._mapping = KeyMapping(model, kept)
            self._dtypes = self._dtypes | {SCORE_WEIGHT: mode(self._dtypes.values())}

    def wants(self, name: str) -> bool:
        return name not in self._unwanted

    def _add_own(self, tensors: dict[str, torch.Tensor]) -> None:
        converted: dict[str, torch.Tensor] = {}
        repeats = {} if self._merged else self._metadata.repeats
        for name in filter(self._dtypes.__contains__, tensors):
            cast = self._cast(name, with_adapter(self._model, self._merged, name, tensors), self._dtypes[name])
            converted |= dict.fromkeys([name, *repeats.get(name, ())], cast)
        if self._text_names:
            self._write({self._text_names[name]: tensor for name, tensor in converted.items()})
        else:
            self._write(self._mapping.to_stored(converted) if self._mapping else converted)

    def _write(self, stored: dict[str, torch.Tensor]) -> None:
        transposed = self._metadata.transposed_shapes
        for key, tensor in sorted(stored.items()):
            if self._files[-1].bytes >= _FILE_BYTES:  # one block of a large mixture fills many files
                self._files[-1].finish()
                self._files.append(self._weights_file(str(len(self._files))))
            self._files[-1].add(key, in_stored_order(key, tensor, transposed))

    def _finish_own(self) -> None:
        names_by_key = self._mapping.names if self._mapping else {}
        for stored in self._untrained:
            name, tensor = names_by_key.get(stored.key, stored.key), stored.read()
            self._write({stored.key: self._cast(name, tensor, self._dtype) if self._dtype else tensor})
        self._files[-1].finish()
        count = len(self._files)
        names = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
        for file, name in zip(self._files, names, strict=True):
            file.path.rename(self._staging / (name if count > 1 else "model.safetensors"))
        if count > 1:
            weight_map = {key: name for name, file in zip(names, self._files, strict=True) for key in file.meta_tensors}
            index = {"metadata": {"total_size": sum(file.bytes for file in self._files)}, "weight_map": weight_map}
            (self._staging / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        self._write_configs()

    def _write_configs(self) -> None:
        def retyped(settings: dict[str, Any]) -> dict[str, Any]:
            return settings | ({"dtype": str(self._dtype).removeprefix("torch.")} if settings.get("dtype") else {})

        files, left_out = self._metadata.files, {ADAPTER_CONFIG, ONLY_MERGED, KEYS, TRANSPOSED, BASE_QUANTIZATION}
        write_files(self._staging, {name: files[name] for name in files.keys() - left_out})
        if self._text_names:
            text_classifier_config(AutoConfig.from_pretrained(self._staging)).save_pretrained(self._staging)
        if self._dtype and (config := self._staging / "config.json").exists():
            config.write_text(json.dumps(json.loads(config.read_bytes(), object_hook=retyped), indent=2) + "\n")


class AdapterWriter(ExportWriter):
    """Writes an adapter for peft. Its tensors are small, so they keep the precision that they were trained in."""

    marker = ADAPTER_CONFIG
    outdated = (GENERATION_CONFIG_NAME,)

    def __init__(
        self, metadata: ExportMetadata, target: ExportTarget, stack: ExitStack, model: Any, names: Collection[str]
    ) -> None:
        """`names` has those of all tensors that may come."""
        super().__init__(metadata, target, stack, model)
        self._adapted = [weight for weight in metadata.dtypes if lora_names(weight)[0] in names]
        self._whole = (metadata.adapter_config or {}).get("modules_to_save") or ()
        self._file = self._weights_file(ADAPTER_WEIGHTS)

    def wants(self, name: str) -> bool:
        return name not in self._metadata.dtypes or enclosing(name, self._whole) is not None

    def _add_own(self, tensors: dict[str, torch.Tensor]) -> None:
        cast = {name: self._cast(name, tensor, tensor.dtype) for name, tensor in tensors.items()}
        for name, tensor in to_peft(cast, self._adapted).items():
            for key in (name, *self._metadata.repeats.get(name, ())):
                self._file.add(KEY_PREFIX + key, tensor)

    def _finish_own(self) -> None:
        self._file.finish()
        files = self._metadata.files
        own = {self.marker, GENERATION_CONFIG_NAME, BASE_QUANTIZATION}  # peft reads only the first, the card the others
        write_files(self._staging, {name: files[name] for name in files.keys() & own})

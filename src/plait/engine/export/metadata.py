"""What an exported folder has besides its tensors' values, and whether an adapter can represent the trained model."""

import copy
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.dynamic_module_utils import custom_object_save

from plait.engine.export.quantization import describe_quantization, unloadable_in_stock
from plait.models.adapter_layout import peft_keys
from plait.models.adapters import ADAPTER_CONFIG, Adapters
from plait.models.classifier import SCORE, classifier_config, classifies_text_alone, is_classifier, set_pad_token
from plait.models.config import PROCESSOR_TEMPLATE
from plait.models.lora_layers import peft_replaces_alike, token_tables
from plait.models.quantization.saved import BASE_QUANTIZATION
from plait.models.source import WeightLoader
from plait.models.structure import get_tensor, head_name, named_tensors, tensors_with_names, vocabulary_size
from plait.models.weights import are_renamed_on_load
from plait.models.wrappers import is_causal_lm
from plait.names import enclosing, is_inside, parent

Files = dict[str, bytes]

ONLY_MERGED = "only_merged.txt"
"""This file is present, with the reason, if no adapter can represent the model."""


KEYS = "keys.json"
"""The keys of the weights files that the model came from, which an export has again."""
TRANSPOSED = "transposed.json"
"""The shapes of the stacks of experts that those files have transposed. transformers reads both forms."""
_DEFAULTS = re.compile(r"(\{% if \S+ is undefined %\}.*\{% endif %\}\n)*")
"""The lines that `tokenizer.template_kwargs` puts in front of a chat template."""


@dataclass(frozen=True)
class ExportMetadata:
    """Configs, tokenizer files and dtypes. It is plain data, so a checkpoint can carry it."""

    dtypes: dict[str, torch.dtype]
    """The dtypes in which the Hugging Face model's tensors were stored."""
    repeats: dict[str, list[str]]
    """A tied tensor's other names, for what has no config to tie it by: an `nn.Sequential`, or an adapter."""
    files: Files
    tokenizer_files: Files
    is_tokenizer_given: bool = field(default=False, kw_only=True)
    """False if the tokenizer is the model's own."""

    @classmethod
    def of(cls, source: WeightLoader, merge_reason: str | None) -> "ExportMetadata":
        model = source.hf_model
        dtypes = {name: source.stored_dtypes.get(name, source.main_dtype) for name in model.state_dict()}
        repeats = {first: others for first, *others in tensors_with_names(model).values()}
        if isinstance(model, nn.Sequential):
            return cls(dtypes, repeats, {}, {})
        tokenizer = source.own_tokenizer if source.tokenizer is None else source.tokenizer
        files = _written_by(lambda folder: _save_configs(source, tokenizer, folder))
        tokenizer_files = _written_by(lambda folder: _save_tokenizer_and_processor(source, tokenizer, folder))
        files |= {KEYS: json.dumps(source.stored_keys).encode()} if source.stored_keys else {}
        files |= {TRANSPOSED: json.dumps(source.transposed_shapes).encode()} if source.transposed_shapes else {}
        files |= {ONLY_MERGED: merge_reason.encode()} if merge_reason else {}
        files |= {BASE_QUANTIZATION: base.to_bytes()} if (base := describe_quantization(source)) else {}
        is_given = source.tokenizer is not None
        return cls(dtypes, repeats if source.adapters else {}, files, tokenizer_files, is_tokenizer_given=is_given)

    def is_adapter(self, merge: bool) -> bool:
        """Whether the export is an adapter, and not a whole model."""
        return ADAPTER_CONFIG in self.files and not (merge or ONLY_MERGED in self.files)

    @property
    def keys(self) -> list[str]:
        keys: list[str] = json.loads(self.files.get(KEYS, "[]"))
        return keys

    @property
    def transposed_shapes(self) -> dict[str, list[int]]:
        shapes: dict[str, list[int]] = json.loads(self.files.get(TRANSPOSED, "{}"))
        return shapes

    @property
    def labels(self) -> int | None:
        """The number of labels, if the model is exported as a classifier."""
        config = json.loads(self.files.get("config.json", "{}"))
        return len(config.get("id2label", range(2))) if is_classifier(config.get("architectures") or ()) else None

    @property
    def pad_token_id(self) -> int | None:
        config = json.loads(self.files.get("config.json", "{}"))
        pad: int | None = config.get("text_config", config).get("pad_token_id")
        return pad

    @property
    def adapter_config(self) -> dict[str, Any] | None:
        return json.loads(self.files[ADAPTER_CONFIG]) if ADAPTER_CONFIG in self.files else None


def read_files(folder: Path) -> Files:
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def write_files(folder: Path, files: Files) -> None:
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)


def _written_by(save: Callable[[Path], None]) -> Files:
    with tempfile.TemporaryDirectory(prefix="plait-") as folder:
        save(Path(folder))
        return read_files(Path(folder))


def _save_tokenizer_and_processor(source: WeightLoader, tokenizer: Any | None, folder: Path) -> None:
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if source.labels and classifies_text_alone(source.hf_model):
        return
    if source.save_processor:
        source.save_processor(folder)
    else:
        write_files(folder, _processor_files(source, tokenizer))


def _processor_files(source: WeightLoader, tokenizer: Any | None) -> Files:
    """A processor prefers a chat template of its own to the tokenizer's, so that one has to follow the run's."""
    files = dict(source.processor_files)
    if PROCESSOR_TEMPLATE not in files:
        return files
    now, before = (str(getattr(own, "chat_template", None)) for own in (tokenizer, source.own_tokenizer))
    if not (now.endswith(before) and _DEFAULTS.fullmatch(now.removesuffix(before))):
        del files[PROCESSOR_TEMPLATE]
    elif defaults := now.removesuffix(before):
        template = defaults + json.loads(files[PROCESSOR_TEMPLATE])["chat_template"]
        files[PROCESSOR_TEMPLATE] = json.dumps({"chat_template": template}, indent=2).encode()
    return files


def _save_configs(source: WeightLoader, tokenizer: Any | None, folder: Path) -> None:
    model, dtype = source.hf_model, source.main_dtype
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if source.labels:
        config = classifier_config(model, source.labels)
        if tokenizer is not None:
            set_pad_token(config, tokenizer)
    if source.adapters:
        _save_adapter_config(source.adapters, source, folder)
    whole = source.whole_model
    ties = whole.get_expanded_tied_weights_keys(all_submodels=True).items()
    is_untied = any(get_tensor(whole, one) is not get_tensor(whole, other) for one, other in ties)
    for part in (config, config.get_text_config(decoder=True)):
        part.dtype = dtype
        if is_untied:
            part.tie_word_embeddings = False
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if not source.labels:
        # Not save_pretrained, which refuses many published configs for flags that have no effect.
        model.generation_config.to_json_file(folder / "generation_config.json")


def _save_adapter_config(adapters: Adapters, source: WeightLoader, folder: Path) -> None:
    config, origin = adapters.peft_config, source.origin
    config.base_model_name_or_path = origin.name if origin else source.hf_model.name_or_path or None
    if origin and Path(origin.name).exists():
        config.base_model_name_or_path = str(Path(origin.name).absolute())
    config.revision, config.inference_mode = origin.revision if origin else None, True
    config.task_type, config.auto_mapping = "CAUSAL_LM", None
    if source.labels:
        config.task_type, config.modules_to_save = "SEQ_CLS", [*(config.modules_to_save or ()), SCORE]
    elif not is_causal_lm(whole := source.whole_model):
        # With a task, peft's auto classes would build the text model alone, on which these keys have no effect.
        kind = {"base_model_class": type(whole).__name__, "parent_library": type(whole).__module__}
        config.task_type, config.auto_mapping = None, kind
    config.save_pretrained(str(folder))


ADAPTER_SAFE_SETTINGS = re.compile(
    r"_token_id$|vocab_size|dropout|pdrop|jitter|aux_loss|^(use_cache|initializer_range|output_\w+)$"
)
"""Settings that only bear on training, or that an adapter's folder has in other ways."""


def reason_to_merge(source: WeightLoader) -> str | None:
    """Return the first change to the base model that an adapter, loaded by peft, would lose."""
    return next(_changes(source), None) if source.adapters else None


def _changes(source: WeightLoader) -> Iterator[str]:
    model, origin, adapters = source.hf_model, source.origin, source.adapters
    assert adapters is not None
    if source.labels and classifies_text_alone(model):
        yield "a classifier's head on this wrapper"
    if are_renamed_on_load(source.whole_model, peft_keys(list(adapters.weights)).values()):
        yield "layers whose keys peft changes as it loads them"
    if adapters.rows:
        tables = token_tables(model)
        yield from (f"trained rows in {name}" for name, table in tables.items() if not peft_replaces_alike(table))
        configs = (model.config, model.config.get_text_config(decoder=True))
        if any(getattr(own, "tie_word_embeddings", False) for own in configs) and head_name(model) in adapters.rows:
            yield "trained rows in a head that the config ties and the weights don't"
    if origin is None:
        return  # whoever has built the model puts the adapter on it
    if not origin.pretrained:
        yield "fresh weights"
    if source.labels and origin.quant_method():  # stock transformers can't load a classifier from such files
        yield "a classifier's head on quantized weights"
    if unloadable_in_stock(source):
        yield "quantized files that stock transformers and peft can't load under it"
    base = replace(origin, config={}).build_on_meta() if origin.config else model
    if base is not model:
        settings = _differences(origin.build_on_meta().config.to_dict(), base.config.to_dict())
        yield from (f"model.config.{key}" for key in settings)
    # peft makes the tables as long as the tokenizer, and draws the new rows anew.
    size, stored_size = vocabulary_size(model), vocabulary_size(base)
    if size != stored_size and size != len(source.tokenizer or ()):
        yield "model.config.vocab_size"
    shapes, saved = {name: tensor.shape for name, tensor in named_tensors(base)}, model.state_dict()
    for tensor, (name, *aliases) in tensors_with_names(model).items():
        is_unused = source.labels and not aliases and is_inside(name, head_name(model) or "")
        if name not in saved or is_unused or enclosing(name, adapters.config.modules_to_save or ()):
            continue
        if name in source.values or name not in source.stored_dtypes:
            yield f"the values of {name}"
        trained = adapters.rows.get(parent(name), ()) if name.endswith(".weight") else ()
        if tensor.shape != shapes.get(name) and not (trained and {*trained} >= {*range(stored_size, size)}):
            yield f"the frozen new rows of {name}"


def _differences(now: dict[str, Any], then: dict[str, Any]) -> Iterator[str]:
    for key, value in now.items():
        if isinstance(value, dict) and isinstance(then.get(key), dict):
            yield from (f"{key}.{inner}" for inner in _differences(value, then[key]))
        elif value != then.get(key) and not ADAPTER_SAFE_SETTINGS.search(str(key)):
            yield key

"""Opening a model's config and tokenizer, from a folder or the hub."""

import copy
import json
import os
import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from plait.errors import Refusal, did_you_mean, first_line
from plait.models.hub import fetch, fetch_optional, has_file, is_commit, refuse_missing_folder

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "chat_template.jinja", "special_tokens_map.json", "added_tokens.json")
PROCESSOR_TEMPLATE = "chat_template.json"
PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "spk_dict.pt", PROCESSOR_TEMPLATE),
)
"""What transformers reads for a multimodal model, beside its config, weights and tokenizer."""
_SHARED_SETTINGS = "tie_word_embeddings|vocab_size|(bos|eos|pad)_token_id"
_PER_LAYER_VOCABULARY = "vocab_size_per_layer_input"

_pickled_tokenizers: dict[tuple[str, str | None, bool], bytes] = {}
"""Those of hub commits, which never change. transformers would ask the hub several times for each further copy."""


def open_config(name: str, revision: str | None, trust_remote_code: bool, overrides: Mapping[str, Any]) -> Any:
    """Load a model's config, with the `overrides` of `model.config` applied."""
    if Path(name).exists() and not (Path(name) / "config.json").is_file():
        inside = Path(name) / "model"
        for adapter in (folder for folder in (Path(name), inside) if (folder / "adapter_config.json").is_file()):
            raise Refusal(
                f"model.name={name} holds an adapter. Set model.name to its base model, and "
                f"model.lora.adapter={adapter}."
            )
        remedy = f"model.name={inside}" if (inside / "config.json").is_file() else "the folder that holds it"
        raise Refusal(f"model.name={name} is not a folder with a config.json. Use {remedy}.")
    refuse_missing_folder(name)
    if fetch(name, "config.json", revision=revision) is None:
        raise Refusal(
            f"model.name={name} can't be opened: the hub has no config.json for it. It takes a model's folder or its "
            "hub name, such as distilbert/distilgpt2. An adapter goes into model.lora.adapter."
        )
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise Refusal(
                f"model.name={name} brings its own code. If you trust it, set model.trust_remote_code=true."
            ) from error
        raise Refusal(
            f"model.name={name} can't be opened: {first_line(error)}\n"
            "It takes a model's folder or its hub name, such as distilbert/distilgpt2."
        ) from error
    return _overridden(config, overrides) if overrides else config


def all_configs(config: Any) -> Iterator[Any]:
    """Yield a config and those inside it, such as its `text_config`."""
    yield config
    for inner in list(vars(config).values()):
        if isinstance(inner, PreTrainedConfig):
            yield from all_configs(inner)


def _overridden(config: Any, overrides: Mapping[str, Any]) -> Any:
    settings, both = config.to_dict(), _in_both_configs(config, overrides)
    _merge(settings, config, both, "model.config")
    text, size = config.get_text_config(decoder=True), both.get("text_config", {}).get("vocab_size")
    if size and size > text.vocab_size and any(hasattr(part, "vocab_offset") for part in all_configs(config)):
        raise Refusal(
            "This model takes the ids beyond its text tokens for image and audio tokens, so its vocabulary can't grow. "
            "In place of tokenizer.add_tokens, use tokens that it has to spare, such as <unused0>."
        )
    try:
        # Built anew rather than edited, so that the config checks the values and derives others from them.
        return type(config).from_dict(settings, name_or_path=config.name_or_path)
    except Exception as error:
        raise Refusal(
            f"model.config={dict(overrides)} doesn't suit this model: {' '.join(str(error).split())} "
            "Set all settings that depend on each other."
        ) from error


def _in_both_configs(config: Any, overrides: Mapping[str, Any]) -> Mapping[str, Any]:
    """A wrapper repeats some settings of its text model, and may read either. Setting one sets both."""
    text, inner = vars(config).get("text_config"), overrides.get("text_config", {})
    if text is None or not isinstance(inner, Mapping):
        return overrides
    shared = {key: value for key, value in {**overrides, **inner}.items() if re.fullmatch(_SHARED_SETTINGS, key)}
    outer = {key: value for key, value in shared.items() if key in vars(config)}
    inner = {key: value for key, value in shared.items() if key in vars(text)} | dict(inner)
    return {**outer, **overrides, "text_config": inner}


def _merge(settings: dict[str, Any], config: Any, overrides: Mapping[str, Any], prefix: str) -> None:
    for given, value in overrides.items():
        key = config.attribute_map.get(given, given)
        if key.lstrip("_") in ("attn_implementation", "experts_implementation"):
            raise Refusal(f"{prefix}.{given} can't be set: plait picks the fastest code that gives the stock numbers.")
        if not hasattr(config, key):
            inner = {
                f"{outer}.{name}": name
                for outer, group in settings.items()
                if isinstance(group, dict)
                for name in group
            }
            moved = [path for path, name in inner.items() if name == key]
            known = [*settings, *config.attribute_map]
            guess = f" Did you mean {prefix}.{moved[0]}?" if moved else did_you_mean(key, known, f"{prefix}.")
            if key == "quantization_config" or key.startswith("load_in_"):
                guess = " To quantize it, set model.quantize to nf4 or int8, with model.lora."
            raise Refusal(f"{prefix}.{given} is not a setting of this model.{guess or ' See its config.json.'}")
        old = getattr(config, key)
        if isinstance(old, PreTrainedConfig) and isinstance(value, Mapping):
            _merge(settings[key], old, value, f"{prefix}.{given}")
        elif isinstance(old, dict) and isinstance(value, Mapping):
            settings[key] = {**copy.deepcopy(old), **value}
        elif isinstance(old, float) and type(value) is int:
            settings[key] = float(value)
        else:
            settings[key] = value
    size, per_layer = overrides.get("vocab_size"), settings.get(_PER_LAYER_VOCABULARY)
    if isinstance(size, int) and size > config.vocab_size and per_layer and _PER_LAYER_VOCABULARY not in overrides:
        settings[_PER_LAYER_VOCABULARY] = max(size, per_layer)  # as resize_token_embeddings does


def has_tokenizer(name: str, revision: str | None) -> bool:
    return fetch(name, *_TOKENIZER_FILES, revision=revision) is not None


def fetch_tokenizer(name: str, revision: str | None) -> None:
    """Download all tokenizer files. transformers skips one that it can't get, and so loses a template or an EOS."""
    if any(has_file(name, file, revision) for file in _TOKENIZER_FILES):
        older = () if has_file(name, "tokenizer.json", revision) else (*_TOKENIZER_FILES, "merges.txt")
        for file in (*_TOKENIZER_SETTINGS, *older):
            has_file(name, file, revision)


def fetch_processor(name: str, revision: str | None) -> dict[str, bytes]:
    """Read the processor's files. They are copied as they are, since opening a processor may need torchvision."""
    return {file: path.read_bytes() for file in PROCESSOR_FILES if (path := fetch_optional(name, file, revision))}


def open_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> Any | None:
    """Load the model's tokenizer. Return `None` if it has no files, where transformers would make an empty one."""
    if pickled := _pickled_tokenizers.get(key := (name, revision, trust_remote_code)):
        return pickle.loads(pickled)
    if not has_tokenizer(name, revision):
        return None
    fetch_tokenizer(name, revision)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
        if not tokenizer.chat_template and (file := fetch_optional(name, PROCESSOR_TEMPLATE, revision)):
            tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]  # only its processor has one
    except Exception as error:
        raise Refusal(f"The tokenizer of model.name={name} can't be opened: {first_line(error)}") from error
    if is_commit(revision) and not Path(name).exists():
        with suppress(Exception):  # a tokenizer with code of its own may not pickle
            _pickled_tokenizers[key] = pickle.dumps(tokenizer)
    return tokenizer


def is_tokenizer_in_memory(name: str, revision: str | None, trust_remote_code: bool) -> bool:
    """Return whether `open_tokenizer` needs neither the hub nor its cache any more."""
    return (name, revision, trust_remote_code) in _pickled_tokenizers


def tokenizer_of_adapter(adapter: str | None, trust_remote_code: bool) -> Any | None:
    """Load the tokenizer that an adapter was trained with, if it was saved with one."""
    return open_tokenizer(os.path.expanduser(adapter), None, trust_remote_code) if adapter else None  # noqa: PTH111

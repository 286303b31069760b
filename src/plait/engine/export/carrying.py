"""Whether an adapter, put on its base by stock peft, is the model that is trained."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from plait.models.source import WeightLoader
from plait.models.token_rows import peft_replaces_alike, token_tables
from plait.models.tree import head_name, named_tensors, tensors_with_names, vocabulary_size
from plait.names import enclosing, is_inside, parent

ADAPTER_SAFE_SETTINGS = re.compile(
    r"_token_id$|vocab_size|dropout|pdrop|jitter|aux_loss|^(use_cache|initializer_range|output_\w+)$"
)
"""Settings that only bear on training, or that an adapter's folder has in other ways."""


def reason_to_merge(source: WeightLoader) -> str | None:
    """The first change that none can carry."""
    return next(_changes(source), None) if source.adapters else None


def _changes(source: WeightLoader) -> Iterator[str]:
    model, origin, adapters = source.stock, source.origin, source.adapters
    assert adapters is not None
    if adapters.rows:
        tables = token_tables(model)
        yield from (f"trained rows in {name}" for name, table in tables.items() if not peft_replaces_alike(table))
        if model.config.get_text_config(decoder=True).tie_word_embeddings and head_name(model) in adapters.rows:
            yield "trained rows in a head that the config ties and the weights don't"
    if origin is None:
        return  # whoever has built the model puts the adapter on it
    if not origin.pretrained:
        yield "fresh weights"
    base = replace(origin, config={}).skeleton() if origin.config else model
    if base is not model:
        settings = _differences(origin.skeleton().config.to_dict(), base.config.to_dict())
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

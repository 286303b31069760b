"""The keys under which a batch has the data's columns, beside those that mean something to plait or the model."""

from collections.abc import Collection, Iterable

from plait.config.data_formats import RowKind
from plait.data.images.rows import IMAGE_INPUTS
from plait.models.vision import TOKEN_TYPES

_OF_ENGINE = (
    *("input_ids", "attention_mask", "labels", "position_ids", *TOKEN_TYPES, "group", IMAGE_INPUTS, "pixel_values"),
    *("shift_labels", "cu_seq_lens_q", "seq_idx"),
)
_OF_KIND: dict[RowKind, tuple[str, ...]] = {
    "unpaired": ("label",),
    "prompts": (
        *("prompts", "completion_mask", "rewards", "truncated", "sampler_logprobs", "old_logprobs"),
        *("turns", "tool_calls", "tool_failures", "tool_overflow"),
    ),
}
_RENAMED = "data/"


def keys_of_columns(names: Iterable[str], reads: RowKind, model_inputs: Collection[str]) -> dict[str, str]:
    """A column keeps its name unless that is taken. It then has `data/` before it."""
    taken = {*_OF_ENGINE, *_OF_KIND.get(reads, ()), *model_inputs}
    return {
        name: _RENAMED + name if name in taken or name.startswith((_RENAMED, "reward/")) else name for name in names
    }

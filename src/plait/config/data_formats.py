"""The file formats and column roles that a recipe can name. `plait.data` reads them."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

RowKind = Literal["examples", "pairs", "unpaired", "prompts"]
"""What an objective takes the rows of the data as."""

Targets = Literal["replies", "last_reply", "completions", "all"]
"""Which tokens count in the loss. `completions` are all that follow a row's prompt, and `messages` have no prompt."""


class Reading(NamedTuple):
    """How an objective reads the data."""

    reads: RowKind
    adds_eos: bool
    keeps_columns: bool = False
    """Whether its batches have the data's columns."""
    joins_documents: bool = True


COLUMN_NAMES = {
    **{role: (role,) for role in ("input_ids", "labels", "attention_mask", "prompt_ids", "chosen_ids", "rejected_ids")},
    "messages": ("messages", "conversations", "conversation", "chat"),
    "completion_mask": ("completion_mask", "assistant_masks"),
    "images": ("images", "image"),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "output": ("output", "response"),
    "prompt": ("prompt", "question", "inputs", "input", "query", "problem"),
    "completion": ("completion", "answer", "targets", "target", "response", "output", "outputs", "solution"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "label": ("label", "kto_tag"),
    "text": ("text", "content", "document"),
}
"""The column names that are recognised for each role, in order of preference."""

TEXT_ROLES = ("system", "instruction", "input", "output", "prompt", "completion", "chosen", "rejected", "text")
"""The roles that several columns can fill together."""

IGNORE = "ignore"
"""The key of `data.columns` that lists the columns to leave out."""

_FORMATS = {
    **dict.fromkeys(("jsonl", "json", "ndjson"), "json"),
    **dict.fromkeys(("txt", "text", "md"), "text"),
    **{"csv": "csv", "tsv": "tsv", "tab": "tsv", "parquet": "parquet", "pq": "parquet", "arrow": "arrow"},
}
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd)$")


def file_format(name: str) -> str | None:
    """Returns the format that a file's name stands for, or `None` if it isn't the name of a data file."""
    return _FORMATS.get(Path(strip_compression(name.lower())).suffix[1:])


def strip_compression(name: str) -> str:
    return _COMPRESSION_SUFFIX.sub("", name)

"""Exporting a checkpoint's weights, in one process and with no code but that of transformers."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from plait.engine.checkpoint.contents import MODEL_FOLDER, Contents, weight_key
from plait.engine.checkpoint.shards import Shards
from plait.engine.export.writer import Writer, in_groups
from plait.errors import Refusal, writing
from plait.models.source import Origin


def export_checkpoint(checkpoint: Path, folder: Path, dtype: torch.dtype | None) -> None:
    """`checkpoint` has been verified."""
    contents, shards, model = Contents.read(checkpoint), Shards(checkpoint), _stock_model(checkpoint)
    with ExitStack() as stack, writing("The model", folder):
        writer = Writer(contents.description(checkpoint), model, folder, dtype, stack)
        for names in in_groups(contents.weights, model):
            writer.add({name: shards.whole(weight_key(name)) for name in names})
        writer.finish()


def _stock_model(checkpoint: Path) -> Any | None:
    """An `nn.Sequential` has none, nor has a model that brings its own code. Neither renames its keys."""
    try:
        return Origin(str(checkpoint / MODEL_FOLDER), pretrained=False).skeleton()
    except Refusal:
        return None

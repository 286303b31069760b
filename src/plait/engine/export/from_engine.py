"""Exporting the weights that an engine's ranks hold."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from plait.distributed.collectives import from_first
from plait.distributed.mesh import Mesh
from plait.engine.build import Built
from plait.engine.export.description import Description
from plait.engine.export.writer import Writer, in_groups
from plait.engine.tensors import gather
from plait.errors import writing


def export_engine(
    built: Built, mesh: Mesh, model: Any, describe: Callable[[], Description], folder: Path, dtype: torch.dtype | None
) -> None:
    """Rank 0 writes, and holds one block at a time."""
    with ExitStack() as stack, writing("The model", folder):
        writers: list[Writer] = []
        from_first("export", lambda: writers.append(Writer(describe(), model, folder, dtype, stack)))
        for names in in_groups((name for name, entry in built.table.items() if entry.saved), model):
            wholes = gather(built.root, [built.table[name] for name in names], mesh)
            gathered = {entry.name: whole.cpu() for entry, whole in wholes if writers}
            from_first("export", lambda: writers[0].add(gathered))  # noqa: B023
        from_first("export", lambda: writers[0].finish())

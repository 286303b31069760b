"""Exporting the weights that an engine's ranks hold."""

from collections.abc import Callable
from contextlib import ExitStack

from plait.distributed.collectives import run_on_rank0
from plait.distributed.mesh import Mesh
from plait.engine.base import BaseWeights, check_base
from plait.engine.build import ParallelModel
from plait.engine.export.adapter_writer import AdapterWriter
from plait.engine.export.description import ExportMetadata
from plait.engine.export.model_writer import ModelWriter
from plait.engine.export.writer import ExportTarget, ExportWriter, group_by_block
from plait.engine.tensors import gather
from plait.errors import writing
from plait.models.source import WeightLoader


def export_engine(
    built: ParallelModel,
    mesh: Mesh,
    source: WeightLoader,
    describe: Callable[[], ExportMetadata],
    base: BaseWeights,
    target: ExportTarget,
) -> None:
    """Rank 0 writes, and holds one block at a time."""
    with ExitStack() as stack, writing("The model", target.folder):
        writers: list[ExportWriter] = []

        def begin() -> list[str]:
            if describe().is_adapter(target.merge):
                writers.append(AdapterWriter(describe(), target, stack, source.stock))
            else:
                check_base(base.digest, source.origin.digest() if source.origin and base.digest else None)
                writers.append(ModelWriter(describe(), target, stack, source.stock, source.adapters))
            return [name for name, entry in built.table.items() if entry.saved and writers[0].wants(name)]

        def add(names: list[str]) -> None:
            wholes = gather(built.root, [built.table[name] for name in names if name not in base.names], mesh)
            gathered = {entry.name: whole.cpu() for entry, whole in wholes if writers}
            read = source.read({name: [()] for name in names if name in base.names}, seed=0)
            run_on_rank0("export", lambda: writers[0].add(gathered | {name: whole for name, (whole,) in read}))

        for names in group_by_block(run_on_rank0("export", begin), source.stock):
            add(names)
        run_on_rank0("export", lambda: writers[0].finish())

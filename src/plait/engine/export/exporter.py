"""Exporting the weights of an engine's ranks, or those of a checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from plait.config import extras
from plait.distributed.mesh import Mesh
from plait.distributed.sync import run_on_rank0
from plait.engine.checkpoint.state import MODEL_FOLDER, CheckpointState, weight_key
from plait.engine.checkpoint.storage import SliceReader
from plait.engine.export.metadata import ExportMetadata
from plait.engine.export.writers import (
    EXTRAS_FILE,
    AdapterWriter,
    ExportTarget,
    ExportWriter,
    ModelWriter,
    group_by_block,
)
from plait.engine.untrained import UntrainedTensors, read_untrained
from plait.engine.weights import BaseWeights, check_base
from plait.errors import Refusal, explain_write_errors, first_line, list_some
from plait.kernels.fp64 import at_least_fp32
from plait.kernels.quantized import round_trip
from plait.models.adapter_layout import from_peft
from plait.models.adapters import Adapters, read_config, read_tensors
from plait.models.classifier import SCORE_WEIGHT
from plait.models.files import StoredTensor
from plait.models.quantization.saved import SavedQuantization
from plait.models.ref import ModelRef
from plait.models.source import WeightLoader
from plait.models.weights import PretrainedWeights
from plait.names import enclosing
from plait.parallel import redistribute
from plait.parallel.parallelize import ParallelModel
from plait.parallel.sharding import local_tensor


def export_engine(
    model: ParallelModel,
    mesh: Mesh,
    source: WeightLoader,
    get_metadata: Callable[[], ExportMetadata],
    base: BaseWeights,
    untrained: UntrainedTensors,
    target: ExportTarget,
) -> None:
    """Gather one block at a time on rank 0, which writes it. All ranks must call this together."""
    with ExitStack() as stack, explain_write_errors("The model", target.folder):
        writers: list[ExportWriter] = []

        def begin() -> list[str]:
            if get_metadata().is_adapter(target.merge):
                writers.append(AdapterWriter(get_metadata(), target, stack, source.hf_model, model.table))
            else:
                check_base(base.digest, source.origin.digest() if source.origin and base.digest else None)
                writers.append(
                    ModelWriter(get_metadata(), target, stack, source.whole_model, source.adapters, untrained.tensors)
                )
            names = (name for name, spec in model.table.items() if spec.saved and name not in source.rounded)
            return list(filter(writers[0].wants, names))

        for names in group_by_block(run_on_rank0("export", begin), source.hf_model):
            gather_block(model, mesh, source, base, names, lambda tensors: writers[0].add(tensors))
        run_on_rank0("export", lambda: writers[0].finish())


def gather_block(
    model: ParallelModel,
    mesh: Mesh,
    source: WeightLoader,
    base: BaseWeights,
    names: list[str],
    use: Callable[[dict[str, torch.Tensor]], None],
) -> None:
    """Call `use` on rank 0, with these tensors whole and on the CPU. All ranks must call this together."""

    def read_base() -> Iterator[tuple[str, torch.Tensor]]:
        for name, (whole,) in source.read({name: [()] for name in names if name in base.names}, seed=0):
            # On the device that training has quantized on, since each breaks ties in its own way.
            how = model.table[name].quantized
            yield name, round_trip(whole.to(mesh.device), how.type, how.transposed).cpu() if how else whole

    gathered: dict[str, torch.Tensor] = {}
    for specs in redistribute.buckets(model.table[name] for name in names if name not in base.names):
        gathered |= redistribute.gather(specs, partial(local_tensor, model.root), mesh, device=torch.device("cpu"))
    run_on_rank0("export", lambda: use(gathered | dict(read_base())))


Readers = dict[str, Callable[[], torch.Tensor]]


def export_checkpoint(checkpoint: Path, target: ExportTarget, adapter: Path | None = None) -> None:
    """Export a verified checkpoint, in one process and with no code but that of transformers and peft.

    A merge takes what has trained from `adapter`, if that is given. It is an export of another step of the same run.
    """
    state, stored, model = CheckpointState.read(checkpoint), SliceReader(checkpoint), _hf_model(checkpoint)
    metadata = state.export_metadata(checkpoint)
    readers: Readers = {name: partial(stored.read_whole, weight_key(name)) for name in state.weights}
    adapters, base = None, list[StoredTensor]()
    if metadata.adapter_config and not metadata.is_adapter(target.merge):
        if model is None:
            raise Refusal("This model brings its own code, so merge with Engine.export(path, merge=True), or peft.")
        adapters = Adapters.from_peft_config(read_config(str(checkpoint / MODEL_FOLDER)), model)
        quantization = SavedQuantization.read(checkpoint / MODEL_FOLDER)
        base_readers, base = _base_weights(model, adapters.config, state, quantization)
        if adapter:
            whole = adapters.config.modules_to_save or ()
            trained = [name for name in readers if name not in state.dtypes or enclosing(name, whole)]
            readers |= _exported_weights(adapter, trained, adapters, model)
        readers = base_readers | readers
    with ExitStack() as stack, explain_write_errors("The model", target.folder):
        writer: ExportWriter
        if metadata.is_adapter(target.merge):
            writer = AdapterWriter(metadata, target, stack, model, readers)
        else:
            writer = ModelWriter(metadata, target, stack, model, adapters, read_untrained(checkpoint, base))
        for names in group_by_block(filter(writer.wants, readers), model):
            writer.add({name: readers[name]() for name in names})
        writer.finish()


def _exported_weights(folder: Path, names: list[str], adapters: Adapters, model: Any) -> Readers:
    """Read back what `AdapterWriter` has written, wide enough that a merge rounds only once."""
    try:
        tensors = from_peft(read_tensors(str(folder)), list(adapters.parameters), model)
        tensors |= {f"heads.{SCORE_WEIGHT}": tensors[SCORE_WEIGHT]} if SCORE_WEIGHT in tensors else {}
        tensors |= load_file(folder / EXTRAS_FILE) if (folder / EXTRAS_FILE).exists() else {}
        return {name: partial(tensors[name].to, at_least_fp32(tensors[name].dtype)) for name in names}
    except (KeyError, OSError, ValueError, SafetensorError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise Refusal(f"{folder} isn't as its run has exported it: {cause}. Put that adapter back.") from None


def _hf_model(checkpoint: Path) -> Any | None:
    """Return the model on the meta device, or `None` for an `nn.Sequential` or remote code, which rename no keys."""
    try:
        return ModelRef(str(checkpoint / MODEL_FOLDER), pretrained=False).build_on_meta()
    except Refusal:
        return None


def _base_weights(
    model: Any, config: Any, state: CheckpointState, quantization: SavedQuantization | None
) -> tuple[Readers, list[StoredTensor]]:
    """Return readers for the weights left in the base model, as training saw them, and all tensors there."""
    left = state.dtypes.keys() - state.weights
    if not (shapes := {name: each.shape for name, each in model.named_parameters() if name in left}):
        return {}, []
    origin = ModelRef(config.base_model_name_or_path, config.revision)
    base = PretrainedWeights(model, origin.stored_tensors())
    if missing := [
        name for name in shapes if name not in base.meta_tensors or base.meta_tensors[name].shape != shapes[name]
    ]:
        raise Refusal(
            f"A merge needs the model that the adapter was trained on, and {config.base_model_name_or_path} doesn't "
            f"have its {list_some(missing, 2)} now. Put it back there, or export the adapter alone."
        )
    check_base(state.base, origin.digest())
    base.stop_rounding()
    if quantization:
        extras.require("bitsandbytes", "Merging into a quantized base")

    def whole(name: str) -> torch.Tensor:
        (values,) = base.read(name, [()])
        if quantization and name in quantization.weights:
            return round_trip(values, quantization.quant_type, quantization.weights[name])
        return values

    return {name: partial(whole, name) for name in shapes}, list(base.stored.values())

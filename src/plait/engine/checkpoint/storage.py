"""Regions of logical tensors in torch's distributed checkpoint. Left to itself, it takes local shards for replicas."""

import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from plait import compat
from plait.engine.checkpoint.folder import DamagedCheckpoint
from plait.errors import first_line
from plait.parallel.sharding import Region


class TensorSlice(NamedTuple):
    """`values` are the region `box` of the tensor `key`, which has `shape`."""

    key: str
    shape: tuple[int, ...]
    box: Region
    values: torch.Tensor

    @property
    def chunk(self) -> dcp.ChunkStorageMetadata:
        return dcp.ChunkStorageMetadata(torch.Size(self.box.start), torch.Size(self.box.size))


def write_slices(folder: Path, shards: list[TensorSlice], group: dist.ProcessGroup) -> list[Path]:
    """The ranks' shards cover each tensor once. Returns the files that this rank has written."""
    writer = _StreamingWriter(folder, sync_files=False)
    try:
        dcp.save({}, storage_writer=writer, planner=_Saving(shards), process_group=group)
    except dcp.CheckpointException as failed:
        raise next(iter(failed.failures.values()))[0] from None
    return [*folder.glob(f"__{group.rank()}_*"), *([folder / ".metadata"] if group.rank() == 0 else [])]


class SliceReader:
    """Reads any region, and takes no collective to do so."""

    def __init__(self, folder: Path) -> None:
        try:
            with (folder / ".metadata").open("rb") as file:
                metadata = _MetadataUnpickler(file).load()
        except (pickle.UnpicklingError, FileNotFoundError) as error:
            raise DamagedCheckpoint(folder, f"its .metadata can't be read ({first_line(error)})") from None
        self._stored: dict[str, Any] = metadata.state_dict_metadata
        self._reader = dcp.FileSystemReader(folder)
        self._reader.set_up_storage_reader(metadata, is_coordinator=False)

    def blank(self, key: str) -> torch.Tensor:
        return torch.empty(self._stored[key].size, dtype=self._stored[key].properties.dtype, device="meta")

    def whole(self, key: str) -> torch.Tensor:
        values = torch.empty_like(self.blank(key), device="cpu")
        self.fill([TensorSlice(key, tuple(values.shape), Region.whole(values.shape), values)])
        return values

    def fill(self, shards: Iterable[TensorSlice]) -> None:
        for shard in shards:
            items = create_read_items_for_chunk_list(shard.key, self._stored[shard.key], [shard.chunk])
            self._reader.read_data(dcp.LoadPlan(items), _Loading(shard.values)).wait()


class _StreamingWriter(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """It would record the folder's path, which doesn't stay the same."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        """torch's own would keep each tensor's copy on the host until the whole file is written."""
        name, results = f"{plan.storage_data.prefix}0.distcp", []
        with (Path(self.path) / name).open("wb") as file:
            for item in plan.items:
                start = file.tell()
                _save(planner.resolve_data(item), file)
                length = file.tell() - start
                results.append(WriteResult(item.index, length, compat.storage_info(name, start, length)))
        (written := Future[list[WriteResult]]()).set_result(results)
        return written


def _save(values: Any, file: BinaryIO) -> None:
    """Raise the system's own error. torch.save goes on to close its archive, and hides it behind another."""
    try:
        torch.save(values, file)
    except RuntimeError as error:
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


class _Saving(dcp.DefaultSavePlanner):
    def __init__(self, shards: list[TensorSlice]) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards = {MetadataIndex(shard.key, shard.box.start): shard for shard in shards}

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan([_write_item(index, shard) for index, shard in self._shards.items()])

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        return _with_own_storage(self._shards[write_item.index].values.detach())


def _with_own_storage(values: torch.Tensor) -> torch.Tensor:
    """On the host, with no copy where it lies there in one piece. torch.save writes all of a tensor's storage."""
    if not (values.is_cpu and values.is_contiguous() and values.numel()):
        return values.to("cpu", copy=True)
    start = int(values.storage_offset()) * values.element_size()
    return values.new_empty(0).set_(values.untyped_storage()[start : start + values.nbytes]).view(values.shape)


def _write_item(index: MetadataIndex, shard: TensorSlice) -> dcp.WriteItem:
    data = TensorWriteData(shard.chunk, TensorProperties(shard.values.dtype), torch.Size(shard.shape))
    return dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data)


class _Loading(dcp.DefaultLoadPlanner):
    def __init__(self, values: torch.Tensor) -> None:
        super().__init__()
        self._values = values

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self._values


class _MetadataUnpickler(pickle.Unpickler):
    """torch's own reader would call whatever the file names."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in compat.CHECKPOINT_METADATA.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and plait runs no code from files")
        return super().find_class(module, name)

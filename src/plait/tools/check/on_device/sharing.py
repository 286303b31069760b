"""Moving large things between rank 0 and the others: with no common file system, and past the collectives on trial."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from plait.distributed.collectives import reporting_lost_ranks, run_on_all, run_on_rank0
from plait.errors import writing
from plait.tools.check.toy import TinyModel


def broadcast(value: Any) -> Any:
    """Rank 0's. An agreement would take a buffer of its size for each rank, on each rank."""
    box = [value]
    with reporting_lost_ranks():
        dist.broadcast_object_list(box, src=0)
    return box[0]


def gather(value: Any) -> list[Any]:
    """Every rank's on rank 0, and none elsewhere."""
    values: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    with reporting_lost_ranks():
        dist.gather_object(value, values, dst=0)
    return values or []


def with_own_files(toy: TinyModel, folder: Path) -> TinyModel:
    """`toy` is as rank 0 has it, in its own `folder`."""
    first = run_on_rank0("check", lambda: folder)
    sources = folder.rglob("*") if dist.get_rank() == 0 else ()
    files = broadcast({path.relative_to(folder): path.read_bytes() for path in sources if path.is_file()})

    def write() -> None:
        with writing("The check's twin", folder):
            for name, content in files.items():
                if not (path := folder / name).exists():
                    path.parent.mkdir(exist_ok=True)
                    path.write_bytes(content)

    def moved(path: Any) -> Any:
        return folder / path.relative_to(first) if isinstance(path, Path) else path

    run_on_all("check", write)
    return replace(toy, model=moved(toy.model), adapter=moved(toy.adapter))

"""What every peer's script shares: its first arguments, its steps, and a metrics.jsonl like that of `plait train`."""

import argparse
import json
import re
import time
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from benchmarks.workloads import IGNORE, ROWS_PER_STEP, Row, in_groups


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model")
    parser.add_argument("rows", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--micro-batch", type=int, choices=[1, 2, 4, 8], default=4)
    parser.add_argument("--rows-per-step", type=int, default=ROWS_PER_STEP)
    return parser


def read_steps(options: argparse.Namespace) -> list[list[Row]]:
    return in_groups([json.loads(line) for line in options.rows.read_text().splitlines()], options.rows_per_step)


def padded(rows: list[Row]) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids, and the token that each place should predict. Padding on the right needs no mask in a causal model."""
    width = max(len(row["input_ids"]) for row in rows)
    ids = [row["input_ids"] + [0] * (width - len(row["input_ids"])) for row in rows]
    targets = [row["labels"][1:] + [IGNORE] * (width + 1 - len(row["labels"])) for row in rows]
    return torch.tensor(ids), torch.tensor(targets)


def by_mesh(parameters: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """No kernel takes tensors of different meshes together, or DTensors with plain ones."""
    groups: dict[object, list[torch.Tensor]] = {}
    for parameter in parameters:
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return list(groups.values())


def clip_across_meshes(groups: list[list[torch.Tensor]], limit: float) -> None:
    norms = [torch.nn.utils.get_total_norm([each.grad for each in group]) for group in groups]
    norm = torch.stack([each.full_tensor() if isinstance(each, DTensor) else each for each in norms]).norm()
    for group in groups:
        torch.nn.utils.clip_grads_with_norm_(group, limit, norm)


class Metrics:
    """Times each step from one call to the next, so that loading the data counts."""

    def __init__(self, folder: Path, steps: list[list[Row]]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / "metrics.jsonl"
        self._tokens = enumerate((sum(len(row["input_ids"]) for row in step) for step in steps), 1)
        self.start()

    def start(self) -> None:
        self._started = time.perf_counter()

    def stepped(self, loss: float, **more: float) -> None:
        seconds = time.perf_counter() - self._started
        peak = torch.tensor(1024 * int(re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]))
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        step, tokens = next(self._tokens)
        if dist.get_rank() == 0:
            line = {"step": step, "loss": loss, "tokens": tokens, "seconds": seconds, "peak_memory": peak.item()}
            with self._path.open("a") as file:
                print(json.dumps(line | more), file=file)
        self.start()  # our bookkeeping is not charged to the peer

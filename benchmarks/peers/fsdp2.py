"""Train in a plain loop, with torch's `fully_shard` on each block and on the root."""

import argparse
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.peers.common import read_steps
from benchmarks.peers.data_parallel import blocks_of, load_model, own_micro_batches, parser_for, train
from benchmarks.workloads import LEARNING_RATE, RANKS, Row


def forward_backward(model: Any, step: list[Row], options: argparse.Namespace) -> float:
    micro_batches, total = own_micro_batches(step, options.micro_batch, options.padding_free), 0.0
    for micro_batch in micro_batches:
        lets_go = options.reshard or micro_batch is micro_batches[-1]
        model.set_requires_gradient_sync(lets_go)
        model.set_reshard_after_backward(lets_go)
        loss = model(**micro_batch).loss
        loss.backward()
        total += loss.item()
    return total


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--reshard", action="store_true", help="gather for each use, and reduce each micro-batch")
    options = parser.parse_args()
    steps = read_steps(options)
    mesh, model = init_device_mesh("cpu", (RANKS,)), load_model(options, steps)
    for block in blocks_of(model):
        fully_shard(block, mesh=mesh, reshard_after_forward=options.reshard)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)

    def compute_gradients(step: list[Row]) -> float:
        total = forward_backward(model, step, options)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return total

    train(steps, compute_gradients, optimizer, options.output)


if __name__ == "__main__":
    main()

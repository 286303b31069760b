"""Train a mixture in a plain loop, under transformers' own expert parallel."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from transformers.distributed import DistributedConfig

from benchmarks.peers.common import Metrics, by_mesh, clip_across_meshes, read_steps
from benchmarks.peers.data_parallel import collate, count_targets, load_model, mean_over_ranks, parser_for
from benchmarks.peers.fsdp2 import forward_backward
from benchmarks.workloads import LEARNING_RATE, RANKS

# What becomes of all but the experts. Only under FSDP do the ranks have different rows.
DENSE = {"fsdp": {"fsdp_size": RANKS}, "tensor": {"tp_size": RANKS}, "copied": {"tp_size": RANKS, "tp_plan": {}}}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--dense", choices=DENSE, default="fsdp")
    parser.add_argument("--dispatch", choices=["all_to_all", "all_reduce"], default="all_to_all")
    parser.add_argument("--reshard", action="store_true", help="gather for each use, as transformers has it by default")
    options = parser.parse_args()
    steps = read_steps(options)
    config = DistributedConfig(ep_size=RANKS, ep_implementation=options.dispatch, **DENSE[options.dense])
    model = load_model(options, steps, distributed_config=config)
    if isinstance(model, FSDPModule) and not options.reshard:
        model.set_reshard_after_forward(False)
    groups = by_mesh(model.parameters())
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], LEARNING_RATE, weight_decay=0, fused=True)

    metrics = Metrics(options.output, steps)
    for step in steps:
        if isinstance(model, FSDPModule):
            total = forward_backward(model, step, options)
        else:
            loss = model(**collate(step, options.padding_free), num_items_in_batch=count_targets(step)).loss
            loss.backward()
            total = loss.item()
        clip_across_meshes(groups, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        metrics.stepped(mean_over_ranks(total))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Train in a plain loop, under transformers' own FSDP, tensor, pipeline or expert parallel."""

import json

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from transformers.distributed import DistributedConfig

from benchmarks.peers.common import by_mesh, clip_across_meshes, read_steps
from benchmarks.peers.data_parallel import collate, count_targets, load_model, parser_for, train
from benchmarks.peers.fsdp2 import forward_backward
from benchmarks.workloads import LEARNING_RATE, Row


def average_gradients(adapters: list[torch.Tensor]) -> None:
    """peft adds them to a model that is already sharded, so FSDP doesn't reduce them."""
    grads = [each.grad for each in adapters]
    dist.all_reduce(flat := torch.nn.utils.parameters_to_vector(grads) / dist.get_world_size())
    torch.nn.utils.vector_to_parameters(flat, grads)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--config", type=json.loads, required=True, help="DistributedConfig's fields, as JSON")
    parser.add_argument("--reshard", action="store_true", help="gather for each use, as transformers has it by default")
    options = parser.parse_args()
    steps = read_steps(options)
    model = load_model(options, steps, distributed_config=DistributedConfig(**options.config))
    if options.lora:
        model = model.get_base_model()
    if isinstance(model, FSDPModule) and not options.reshard:
        model.set_reshard_after_forward(False)
    groups = by_mesh(each for each in model.parameters() if each.requires_grad)
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], LEARNING_RATE, weight_decay=0, fused=True)

    def compute_gradients(step: list[Row]) -> float:
        if isinstance(model, FSDPModule):
            total = forward_backward(model, step, options)
            if options.lora:
                average_gradients(groups[0])
        else:  # all ranks have the same rows
            loss = model(**collate(step, options.padding_free), num_items_in_batch=count_targets(step)).loss
            if loss is None:
                raise RuntimeError("the model returns no loss, since its pipeline has only a forward pass")
            loss.backward()
            total = loss.item()
        clip_across_meshes(groups, 1.0)
        return total

    train(steps, compute_gradients, optimizer, options.output)


if __name__ == "__main__":
    main()

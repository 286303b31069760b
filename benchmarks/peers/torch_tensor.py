"""Train a Llama under torch's `parallelize_module`, with the vocabulary and the loss split too."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from transformers import AutoModelForCausalLM

from benchmarks.peers.common import Metrics, by_mesh, clip_across_meshes, padded, parser_for, read_steps
from benchmarks.workloads import IGNORE, LEARNING_RATE, RANKS, in_groups

# Inputs become DTensors once for each part, so that backward has one all-reduce there, not one for each projection.
WHOLE = {"hidden_states": Replicate()}
STYLES = {
    "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
    "model.layers.*.self_attn": PrepareModuleInput(input_kwarg_layouts=WHOLE, desired_input_kwarg_layouts=WHOLE),
    "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
    "model.layers.*.self_attn.o_proj": RowwiseParallel(),
    "model.layers.*.mlp": PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate()),
    "model.layers.*.mlp.gate_proj": ColwiseParallel(),
    "model.layers.*.mlp.up_proj": ColwiseParallel(),
    "model.layers.*.mlp.down_proj": RowwiseParallel(),
    "lm_head": ColwiseParallel(use_local_output=False),
}


def main() -> None:
    options = parser_for(__doc__).parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    parallelize_module(model, init_device_mesh("cpu", (RANKS,)), STYLES)
    groups = by_mesh(model.parameters())
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], LEARNING_RATE, weight_decay=0, fused=True)

    steps = read_steps(options)
    metrics = Metrics(options.output, steps)
    for step in steps:
        ordered = sorted(step, key=lambda row: len(row["input_ids"]))
        micro_batches = [padded(rows) for rows in in_groups(ordered, options.micro_batch)]
        count = sum((targets != IGNORE).sum().item() for _, targets in micro_batches)
        total = 0.0
        for ids, targets in micro_batches:
            logits = model(input_ids=ids, use_cache=False).logits
            with loss_parallel():
                loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
                (loss / count).backward()
            total += loss.full_tensor().item() / count
        clip_across_meshes(groups, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        metrics.stepped(total)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

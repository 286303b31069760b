"""Train under Accelerate's `sp_size`, which is DeepSpeed's Ulysses. Its `cp_size` refuses the CPU."""

import json

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig

from benchmarks.peers.common import Metrics, read_steps
from benchmarks.peers.data_parallel import count_targets, load_model, mean_over_ranks, parser_for
from benchmarks.peers.deepspeed_ulysses import own_tokens
from benchmarks.workloads import LEARNING_RATE, RANKS


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--zero", type=json.loads, default={}, help="more keys of zero_optimization, as JSON")
    options = parser.parse_args()
    steps = read_steps(options)
    settings = {
        "train_micro_batch_size_per_gpu": options.rows_per_step,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 1} | options.zero,
    }
    handler = DeepSpeedSequenceParallelConfig(sp_attn_implementation=options.attention)
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=settings),
        parallelism_config=ParallelismConfig(sp_size=RANKS, sp_handler=handler),
    )
    model = load_model(options, steps)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    model, optimizer = accelerator.prepare(model, optimizer)

    metrics = Metrics(options.output, steps)
    for step in steps:
        shard = own_tokens(step)
        loss = model(**shard, labels=shard["shift_labels"], num_items_in_batch=count_targets(step)).loss
        accelerator.backward(loss)
        optimizer.step()
        metrics.stepped(RANKS * mean_over_ranks(loss.item()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

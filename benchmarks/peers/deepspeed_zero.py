"""Train in DeepSpeed's engine, under one of its ZeRO stages."""

import json

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import set_z3_leaf_modules

from benchmarks.peers.common import Metrics, read_steps
from benchmarks.peers.data_parallel import blocks_of, load_model, mean_over_ranks, own_micro_batches, parser_for
from benchmarks.workloads import LEARNING_RATE


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--stage", type=int, choices=[1, 2, 3], required=True)
    parser.add_argument("--zero", type=json.loads, default={}, help="more keys of zero_optimization, as JSON")
    options = parser.parse_args()
    deepspeed.init_distributed("gloo")
    steps = read_steps(options)
    model = load_model(options, steps)
    if options.stage == 3:  # one gather for each block, and no hooks inside what is compiled
        set_z3_leaf_modules(model, [type(blocks_of(model)[0])])
    settings = {
        "train_batch_size": options.rows_per_step,
        "train_micro_batch_size_per_gpu": options.micro_batch,
        "gradient_clipping": 1.0,
        "steps_per_print": 10**9,
        "zero_optimization": {"stage": options.stage} | options.zero,
    }
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)

    metrics = Metrics(options.output, steps)
    for step in steps:
        total = 0.0
        for micro_batch in own_micro_batches(step, options.micro_batch, options.padding_free):
            loss = engine(**micro_batch).loss
            engine.backward(loss, scale_wrt_gas=False)
            engine.step()
            total += loss.item()
        metrics.stepped(mean_over_ranks(total))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

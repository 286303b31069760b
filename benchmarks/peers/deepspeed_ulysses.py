"""Train under DeepSpeed's Ulysses sequence parallel for transformers' models, which is part of its ALST."""

import json

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from deepspeed.utils import set_z3_leaf_modules

from benchmarks.peers.common import Metrics, padded, read_steps
from benchmarks.peers.data_parallel import blocks_of, count_targets, load_model, mean_over_ranks, parser_for
from benchmarks.workloads import LEARNING_RATE, RANKS, Row


def own_tokens(step: list[Row]) -> dict[str, torch.Tensor]:
    """What DeepSpeed's adapter of data loaders yields, without the collectives that it needs to gather the rows."""
    ids, targets = padded(step)
    whole = {"input_ids": ids, "position_ids": torch.arange(ids.shape[1]).expand_as(ids), "shift_labels": targets}
    return {key: value.chunk(RANKS, dim=1)[dist.get_rank()].contiguous() for key, value in whole.items()}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--stage", type=int, choices=[1, 2, 3], required=True)
    parser.add_argument("--zero", type=json.loads, default={}, help="more keys of zero_optimization, as JSON")
    options = parser.parse_args()
    deepspeed.init_distributed("gloo")
    steps = read_steps(options)
    model = load_model(options, steps)
    if options.stage == 3:
        set_z3_leaf_modules(model, [type(blocks_of(model)[0])])
    groups = UlyssesSPAttentionHF.register_with_transformers(
        model,
        options.attention,
        sequence_parallel_size=RANKS,
        micro_batch_size=options.rows_per_step,
        seq_length=len(steps[0][0]["input_ids"]),
        seq_length_is_variable=False,
    )
    settings = {
        "train_micro_batch_size_per_gpu": options.rows_per_step,
        "sequence_parallel_size": RANKS,
        "gradient_clipping": 1.0,
        "steps_per_print": 10**9,
        "zero_optimization": {"stage": options.stage} | options.zero,
    }
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings, mpu=groups)

    metrics = Metrics(options.output, steps)
    for step in steps:
        shard = own_tokens(step)
        # DeepSpeed sums the gradients of the ranks that share a row.
        loss = engine(**shard, labels=shard["shift_labels"], num_items_in_batch=count_targets(step)).loss
        engine.backward(loss)
        engine.step()
        metrics.stepped(RANKS * mean_over_ranks(loss.item()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Train with transformers' Trainer or TRL's SFTTrainer, and write metrics.jsonl as `plait train` does.

Runs under torchrun, in the peers' environment. The options are the settings worth tuning.
"""

import argparse
import itertools
import json
from typing import Any

import torch
import torch.distributed as dist
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from benchmarks.peers.common import Metrics, in_groups, parser_for, read_steps
from benchmarks.workloads import LEARNING_RATE, RANKS, ROWS_PER_STEP, Row


class MetricsWriter(TrainerCallback):
    def __init__(self, metrics: Metrics) -> None:
        self.metrics = metrics

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.metrics.start()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:  # not the summary after the last step
            self.metrics.stepped(logs["loss"])


def balance(step: list[Row], micro_batch: int, padded: bool) -> list[Row]:
    """Order one step's rows so that the busiest rank computes as few positions as possible.

    The peers' own length-aware samplers would move rows between steps; this gives them the benefit without.
    """

    def micro_batches(rows: list[Row]) -> list[list[Row]]:
        return in_groups(rows, micro_batch)

    def positions(rows: list[Row]) -> int:
        lengths = [[len(row["input_ids"]) for row in batch] for batch in micro_batches(rows)]
        return sum(max(batch) * len(batch) if padded else sum(batch) for batch in lengths)

    step = sorted(step, key=lambda row: -len(row["input_ids"]))
    splits = (
        ([step[i] for i in first], [row for i, row in enumerate(step) if i not in first])
        for first in itertools.combinations(range(len(step)), len(step) // 2)
    )
    best = min(splits, key=lambda split: max(map(positions, split)))
    # accelerate deals consecutive micro-batches to the two ranks in turn.
    return [row for turn in zip(*map(micro_batches, best), strict=True) for batch in turn for row in batch]


def build_trainer(options: argparse.Namespace, rows: list[Row]) -> Trainer:
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, attn_implementation=options.attention
    )
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    settings = {
        "output_dir": str(options.output),
        "max_steps": len(rows) // ROWS_PER_STEP,
        "per_device_train_batch_size": options.micro_batch,
        "gradient_accumulation_steps": ROWS_PER_STEP // RANKS // options.micro_batch,
        "train_sampling_strategy": "sequential",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 1.0,
        "optim": "adamw_torch_fused",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "use_cache": False,
        "ddp_backend": "gloo",
        "ddp_find_unused_parameters": False,
        "ddp_broadcast_buffers": False,
        "dataloader_num_workers": 0,  # the rows are already tokenized, and workers would take the ranks' CPU
        "dataloader_pin_memory": False,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | options.arguments
    if not options.trl:
        collator = DataCollatorForSeq2Seq(tokenizer)
        return Trainer(model, TrainingArguments(**settings), collator, train_dataset=rows)

    # Imported here so that Trainer's memory does not include them.
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    trl_settings = {
        "padding_free": True,
        "max_length": None,
        "pad_to_multiple_of": None,
        "dataset_kwargs": {"skip_prepare_dataset": True},
    }
    config = SFTConfig(**trl_settings | settings)
    return SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--trl", action="store_true", help="SFTTrainer in place of Trainer")
    parser.add_argument("--attention", choices=["sdpa", "eager"], default="sdpa")
    parser.add_argument("--bucket-view", action="store_true", help="DDP's gradient_as_bucket_view")
    parser.add_argument("--arguments", type=json.loads, default={}, help="more TrainingArguments, as JSON")
    options = parser.parse_args()

    steps = read_steps(options.rows)
    rows = [row for step in steps for row in balance(step, options.micro_batch, padded=not options.trl)]
    trainer = build_trainer(options, rows)
    # TrainingArguments has no field for this one.
    trainer.accelerator.ddp_handler.gradient_as_bucket_view = options.bucket_view
    trainer.add_callback(MetricsWriter(Metrics(options.output, steps)))
    trainer.train()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

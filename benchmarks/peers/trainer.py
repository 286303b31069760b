"""Train with transformers' Trainer or TRL's SFTTrainer, and write metrics.jsonl as `plait train` does.

Runs under torchrun, in the peers' environment. The options are the settings worth tuning.
"""

import argparse
import json
from functools import partial
from typing import Any

import torch.distributed as dist
from transformers import AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

from benchmarks.peers.common import Metrics, read_steps
from benchmarks.peers.data_parallel import balance, collate, load_model, parser_for
from benchmarks.workloads import LEARNING_RATE, RANKS, Row


class MetricsWriter(TrainerCallback):
    def __init__(self, metrics: Metrics) -> None:
        self.metrics = metrics

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.metrics.start()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:  # not the summary after the last step
            self.metrics.stepped(logs["loss"])


def in_turns(step: list[Row], options: argparse.Namespace) -> list[Row]:
    """accelerate deals consecutive micro-batches to the two ranks in turn."""
    ranks = balance(step, options.micro_batch, padded=not (options.trl or options.padding_free))
    return [row for turn in zip(*ranks, strict=True) for batch in turn for row in batch]


def training_arguments(options: argparse.Namespace, steps: int) -> dict[str, Any]:
    return {
        "output_dir": str(options.output),
        "max_steps": steps,
        "per_device_train_batch_size": options.micro_batch,
        "gradient_accumulation_steps": options.rows_per_step // RANKS // options.micro_batch,
        "train_sampling_strategy": "sequential",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 1.0,
        "optim": "adamw_torch_fused",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": options.recompute,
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
    }


def build_trainer(options: argparse.Namespace, steps: list[list[Row]]) -> Trainer:
    model, rows = load_model(options, steps), [row for step in steps for row in in_turns(step, options)]
    settings = training_arguments(options, len(steps)) | options.arguments
    if not options.trl:
        collator = partial(collate, padding_free=options.padding_free)
        return Trainer(model, TrainingArguments(**settings), collator, train_dataset=rows)

    # Imported here so that Trainer's memory does not include them.
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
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
    parser.add_argument("--bucket-view", action="store_true", help="DDP's gradient_as_bucket_view")
    parser.add_argument("--arguments", type=json.loads, default={}, help="more TrainingArguments, as JSON")
    options = parser.parse_args()

    steps = read_steps(options)
    trainer = build_trainer(options, steps)
    if trainer.args.fsdp and not trainer.is_fsdp_enabled:
        raise RuntimeError(f"accelerate ignores fsdp under {trainer.accelerator.distributed_type}, and would run DDP")
    # TrainingArguments has no field for this one.
    trainer.accelerator.ddp_handler.gradient_as_bucket_view = options.bucket_view
    trainer.add_callback(MetricsWriter(Metrics(options.output, steps)))
    trainer.train()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Train with transformers' Trainer or TRL's SFTTrainer, and write metrics.jsonl as `plait train` does.

Runs under torchrun, in the peers' environment. The options are the settings worth tuning.
"""

import argparse
import itertools
import json
import re
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainerState,
    TrainingArguments,
)
from workloads import LEARNING_RATE, MODEL, RANKS, ROWS_PER_STEP, Row


class MetricsWriter(TrainerCallback):
    """Times each step from one log call to the next, so that loading the data counts."""

    def __init__(self, path: Path, tokens_per_step: list[int]) -> None:
        self.path = path
        self.tokens_per_step = tokens_per_step
        self.started = 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_log(self, _: Any, state: TrainerState, *__: Any, logs: dict[str, float], **___: Any) -> None:
        if "loss" not in logs:  # the summary after the last step
            return
        seconds = time.perf_counter() - self.started
        peak = torch.tensor(peak_resident_bytes())
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        if state.is_world_process_zero:
            line = {
                "step": state.global_step,
                "loss": logs["loss"],
                "tokens": self.tokens_per_step[state.global_step - 1],
                "seconds": seconds,
                "peak_memory": peak.item(),
            }
            with self.path.open("a") as file:
                print(json.dumps(line), file=file)
        self.started = time.perf_counter()  # our bookkeeping is not charged to the peer


def peak_resident_bytes() -> int:
    return int(re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def balance(step: list[Row], micro_batch: int, padded: bool) -> list[Row]:
    """Order one step's rows so that the busiest rank computes as few positions as possible.

    The peers' own length-aware samplers would move rows between steps; this gives them the benefit without.
    """

    def micro_batches(rows: list[Row]) -> list[list[Row]]:
        return [rows[start : start + micro_batch] for start in range(0, len(rows), micro_batch)]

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
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation=options.attention)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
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
    if options.library == "trainer":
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["trainer", "trl"])
    parser.add_argument("rows", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--micro-batch", type=int, choices=[1, 2, 4], default=4)
    parser.add_argument("--attention", choices=["sdpa", "eager"], default="sdpa")
    parser.add_argument("--bucket-view", action="store_true", help="DDP's gradient_as_bucket_view")
    parser.add_argument("--arguments", type=json.loads, default={}, help="more TrainingArguments, as JSON")
    options = parser.parse_args()

    rows = [json.loads(line) for line in options.rows.read_text().splitlines()]
    steps = [rows[start : start + ROWS_PER_STEP] for start in range(0, len(rows), ROWS_PER_STEP)]
    padded = options.library == "trainer"
    trainer = build_trainer(options, [r for step in steps for r in balance(step, options.micro_batch, padded)])
    # TrainingArguments has no field for this one.
    trainer.accelerator.ddp_handler.gradient_as_bucket_view = options.bucket_view
    options.output.mkdir(parents=True, exist_ok=True)
    tokens_per_step = [sum(len(row["input_ids"]) for row in step) for step in steps]
    trainer.add_callback(MetricsWriter(options.output / "metrics.jsonl", tokens_per_step))
    trainer.train()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Train a vision-language model with TRL's SFTTrainer. Its tower is frozen, as in plait by default."""

import argparse
import copy
import itertools
from typing import Any

import torch
import torch.distributed as dist
from datasets import Dataset, Image, List
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

from benchmarks.peers.common import Metrics, parser_for, read_steps
from benchmarks.peers.trainer import MetricsWriter, training_arguments
from benchmarks.workloads import Row, in_groups

PICTURE_COST = 300
"""SmolVLM's frozen tower takes as many FLOPs for a picture as training on so many tokens."""


def balanced(step: list[Row], micro_batch: int) -> list[Row]:
    """Order the rows so that accelerate, which deals micro-batches to the ranks in turn, gives both the same work."""

    def cost(rows: list[Row]) -> int:
        return sum(len(row["input_ids"]) + PICTURE_COST * len(row["images"]) for row in rows)

    def split(first: tuple[int, ...]) -> list[list[Row]]:
        return [[row for index, row in enumerate(step) if (index in first) == side] for side in (True, False)]

    splits = map(split, itertools.combinations(range(len(step)), len(step) // 2))
    ranks = [in_groups(rows, micro_batch) for rows in min(splits, key=lambda ranks: max(map(cost, ranks)))]
    return [row for turn in zip(*ranks, strict=True) for batch in turn for row in batch]


def as_dataset(rows: list[Row]) -> Dataset:
    """Pictures are decoded as a step reads them."""
    columns = [{key: row[key] for key in ("prompt", "completion", "images")} for row in rows]
    return Dataset.from_list(columns).cast_column("images", List(Image()))


def load_model(options: argparse.Namespace) -> Any:
    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32, attn_implementation="sdpa")
    model.model.vision_model.requires_grad_(False)
    for block in (*model.model.vision_model.encoder.layers, *model.model.text_model.layers) if options.compile else ():
        block.forward = torch.compile(block.forward, dynamic=True)
    return model


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--balance", action="store_true", help="reorder each step's rows, which TRL can't do itself")
    parser.add_argument("--recompute", action="store_true", help="activation checkpointing of each block")
    parser.add_argument("--compile", action="store_true", help="each block, with torch.compile")
    options = parser.parse_args()

    steps, processor = read_steps(options), AutoProcessor.from_pretrained(options.model)
    rows = [row for step in steps for row in step]
    # A micro-batch without a picture leaves the projector unused.
    settings = training_arguments(options, len(steps)) | {"ddp_find_unused_parameters": True}
    config = SFTConfig(**settings, max_length=None)
    trainer = SFTTrainer(load_model(options), config, train_dataset=as_dataset(rows), processing_class=processor)
    for row, decoded in zip(rows, trainer.train_dataset, strict=True):
        row["input_ids"] = trainer.data_collator([copy.copy(decoded)])["input_ids"][0].tolist()
    if options.balance:
        trainer.train_dataset = as_dataset([row for step in steps for row in balanced(step, options.micro_batch)])
    trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
    trainer.add_callback(MetricsWriter(Metrics(options.output, steps)))
    trainer.train()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

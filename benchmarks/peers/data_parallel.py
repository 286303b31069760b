"""What the data-parallel peers share: the stock model with its switches, and rows dealt evenly to the ranks."""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, DataCollatorWithFlattening

from benchmarks.peers import common
from benchmarks.workloads import IGNORE, RANKS, Row, in_groups


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = common.parser_for(description)
    parser.add_argument("--attention", choices=["sdpa", "eager"], default="sdpa")
    parser.add_argument("--recompute", action="store_true", help="activation checkpointing of each block")
    parser.add_argument("--compile", nargs="+", choices=["blocks", "loss"], default=[], help="with torch.compile")
    parser.add_argument("--experts", choices=["grouped_mm", "batched_mm", "eager"], help="a mixture's implementation")
    parser.add_argument("--padding-free", action="store_true", help="a micro-batch's rows as one, with position_ids")
    parser.add_argument("--lora", action="store_true", help="train MODEL-adapter")
    parser.add_argument("--nf4", action="store_true", help="hold the frozen weights in 4 bits")
    return parser


def load_model(options: argparse.Namespace, steps: list[list[Row]], **settings: Any) -> Any:
    settings |= {"experts_implementation": options.experts} if options.experts else {}
    if options.nf4:  # without double quantization, which would cost time
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
        settings["quantization_config"] = nf4
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, attn_implementation=options.attention, use_cache=False, **settings
    )
    if options.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    is_ragged = len({len(row["input_ids"]) for step in steps for row in step}) > 1
    # Only `forward`, so that the hooks of whatever shards a block stay outside the graph.
    for block in blocks_of(model) if "blocks" in options.compile else ():
        block.forward = torch.compile(block.forward, dynamic=is_ragged)
    if "loss" in options.compile:
        model.loss_function = torch.compile(model.loss_function, dynamic=is_ragged)
    if options.lora:
        from peft import PeftModel  # here, so that the other races' memory doesn't include it

        model = PeftModel.from_pretrained(model, f"{options.model}-adapter", is_trainable=True)
    return model.train()


def blocks_of(model: Any) -> list[torch.nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in model._no_split_modules]


def balance(step: list[Row], micro_batch: int, padded: bool = True) -> list[list[list[Row]]]:
    """Each rank's micro-batches, such that the busier one computes as few positions as possible.

    The peers' own length-aware samplers would move rows between steps; this gives them the benefit without.
    """

    def positions(batches: list[list[Row]]) -> int:
        lengths = [[len(row["input_ids"]) for row in batch] for batch in batches]
        return sum(max(batch) * len(batch) if padded else sum(batch) for batch in lengths)

    def split(first: tuple[int, ...]) -> list[list[list[Row]]]:
        shares = ([row for index, row in enumerate(step) if (index in first) == side] for side in (True, False))
        return [in_groups(share, micro_batch) for share in shares]

    step = sorted(step, key=lambda row: -len(row["input_ids"]))
    splits = map(split, itertools.combinations(range(len(step)), len(step) // 2))
    return min(splits, key=lambda ranks: max(map(positions, ranks)))


def collate(rows: list[Row], padding_free: bool = False) -> dict[str, torch.Tensor]:
    """Padding on the right needs no mask in a causal model, and attention is faster without one."""
    if padding_free:
        return DataCollatorWithFlattening()(rows)
    ids, targets = common.padded(rows)
    return {"input_ids": ids, "labels": targets.roll(1, dims=1)}


def count_targets(rows: list[Row]) -> torch.Tensor:
    return torch.tensor(sum(label != IGNORE for row in rows for label in row["labels"][1:]))


def own_micro_batches(step: list[Row], size: int, padding_free: bool = False) -> list[dict[str, torch.Tensor]]:
    """Their losses, added up and averaged over the ranks, are the mean over the step's targets."""
    share, own = count_targets(step) / RANKS, balance(step, size, not padding_free)[dist.get_rank()]
    return [collate(rows, padding_free) | {"num_items_in_batch": share} for rows in own]


def mean_over_ranks(loss: float) -> float:
    dist.all_reduce(total := torch.tensor(loss))
    return total.item() / RANKS


def train(
    steps: list[list[Row]], compute_gradients: Callable[[list[Row]], float], optimizer: Any, output: Path
) -> None:
    """Run a plain loop. `compute_gradients` also clips them, and returns this rank's loss."""
    metrics = common.Metrics(output, steps)
    for step in steps:
        loss = compute_gradients(step)
        optimizer.step()
        optimizer.zero_grad()
        metrics.stepped(mean_over_ranks(loss))
    dist.destroy_process_group()

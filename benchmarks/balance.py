"""A step on one long row and many short ones, dealt by their cost and dealt by their tokens."""

import time
from statistics import median

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import plait
from benchmarks.workloads import RANKS

LONG, SHORT, SHORT_ROWS = 4096, 128, 96
BUDGET = 1024
STEPS = 3
LAYOUTS = {"ZeRO-1": {"data": RANKS, "zero": 1}, "ZeRO-3": {"data": RANKS, "zero": 3}}


def seconds(layout: plait.Layout) -> dict[bool, float]:
    """By whether attention is counted. The two ways take turns on one engine."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, max_position_embeddings=LONG, **sizes))
    engine = plait.Engine(model, layout=layout, optimizer=torch.optim.SGD, device="cpu")
    mask = torch.arange(LONG) < torch.tensor([LONG] + [SHORT] * SHORT_ROWS)[:, None]
    batch = {"input_ids": torch.arange(LONG) % 256 * mask, "attention_mask": mask}
    runner, times = engine._runner, {False: list[float](), True: list[float]()}
    for _ in range(1 + STEPS):
        for by_cost, own in times.items():
            runner.restore_random_state(runner.random_state() | {"balances_attention": by_cost})
            dist.barrier()
            began = time.perf_counter()
            engine.step(batch)
            own.append(time.perf_counter() - began)
    return {by_cost: median(own[1:]) for by_cost, own in times.items()}


def main() -> None:
    print(f"{RANKS} ranks, a row of {LONG} tokens and {SHORT_ROWS} of {SHORT}, {BUDGET} tokens in a micro-batch")
    for name, settings in LAYOUTS.items():
        took = plait.launch(seconds, RANKS, plait.Layout(micro_batch_tokens=BUDGET, **settings), device="cpu")
        print(f"{name:9} by tokens {took[False]:.2f} s, by cost {took[True]:.2f} s: {took[False] / took[True]:.2f}x")


if __name__ == "__main__":
    main()

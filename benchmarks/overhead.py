"""The fixed cost of a step: plait beside a plain loop, on a model so small that it hides nothing."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import plait

WARM_UP = 5


def steps(rows: int, length: int) -> dict[str, Callable[[], object]]:
    """Both clip, update with fused AdamW and read the loss, in one process on the CPU."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2))
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(sizes["vocab_size"], (rows, length)))
    adamw = partial(torch.optim.AdamW, lr=1e-5, fused=True)
    engine = plait.Engine(copy.deepcopy(model), optimizer=adamw, clip=1.0, precision="fp32", device="cpu")
    optimizer = adamw(model.parameters())

    def plain() -> float:
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return {"plain loop": plain, "plait": partial(engine.step, batch)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--length", type=int, default=32)
    options = parser.parse_args()
    torch.set_num_threads(1)
    contestants = steps(options.rows, options.length)
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(WARM_UP + options.steps):
        for name, step in contestants.items():  # in turns, so that the machine's drift hits both
            start = time.process_time()
            step()
            seconds[name].append(time.process_time() - start)
    medians = {name: statistics.median(own[WARM_UP:]) for name, own in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {1000 * median:.1f} ms of CPU time a step")
    print(f"plait / plain loop: {medians['plait'] / medians['plain loop']:.2f}")


if __name__ == "__main__":
    main()

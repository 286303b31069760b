"""Generation under ZeRO-3 on two CPU ranks, against stock `generate` on a model under stock `fully_shard`."""

import time
from collections.abc import Callable
from statistics import median

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import plait
from benchmarks.workloads import MODEL, RANKS

PROMPTS, PROMPT_LENGTH, NEW_TOKENS, ROUNDS = 8, 16, 32, 3
OPTIONS = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": 0}

Generate = Callable[[torch.Tensor], torch.Tensor]


def hf_generate(reshards: bool) -> Generate:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    for block in model.transformer.h:
        fully_shard(block, reshard_after_forward=reshards)
    fully_shard(model)  # the root, with the embedding, stays gathered by default

    def generate(ids: torch.Tensor) -> torch.Tensor:
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), synced_gpus=True, **OPTIONS)
        for unit in (*model.transformer.h, model):
            unit.reshard()  # as a training step needs it
        return tokens

    return generate


def race() -> dict[str, list[float]]:
    engine = plait.Engine(MODEL, layout=plait.Layout(data=RANKS, zero=3), device="cpu")
    contestants = {
        "plait": lambda ids: engine.generate(ids, local=True, **OPTIONS),
        "fully_shard": hf_generate(reshards=True),
        "fully_shard, kept gathered": hf_generate(reshards=False),
    }
    prompts = torch.randint(1000, 20000, (PROMPTS, PROMPT_LENGTH), generator=torch.Generator().manual_seed(0))
    own = prompts.chunk(RANKS)[engine.rank]
    first, *others = (generate(own) for generate in contestants.values())  # which warms them up
    if not all(torch.equal(first, other) for other in others):
        raise SystemExit("The contestants' tokens differ.")
    speeds: dict[str, list[float]] = {name: [] for name in contestants}
    for number in range(ROUNDS):
        for name in reversed(contestants) if number % 2 else contestants:
            dist.barrier()
            began = time.perf_counter()
            contestants[name](own)
            dist.barrier()
            speeds[name].append(PROMPTS * NEW_TOKENS / (time.perf_counter() - began))
    return speeds


def main() -> None:
    speeds = plait.launch(race, RANKS, device="cpu")
    for name, own in speeds.items():
        ratio = "" if name == "plait" else f"; plait has {median(speeds['plait']) / median(own):.2f} times as many"
        print(f"{name}: {median(own):.1f} new tokens/s ({min(own):.1f}-{max(own):.1f}){ratio}")


if __name__ == "__main__":
    main()

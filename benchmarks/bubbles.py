"""The share of a step that the ranks of a pipeline spend idle, beside that of each schedule's paper."""

import time
from statistics import median

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import plait
from benchmarks.workloads import RANKS

MICRO_BATCHES = 4
LENGTH = 256
STEPS = 5
# By how much each schedule shortens the wait for the pipeline to fill and drain.
GAINS = {"gpipe": 1, "1f1b": 1, "interleaved": 2, "zero-bubble": 3}


def idle_share(schedule: str) -> float:
    """The vocabulary is small, so that the stages are equal, as the papers assume."""
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_hidden_layers": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))
    layout = plait.Layout(pipeline=RANKS, pipeline_schedule=schedule, micro_batch_tokens=LENGTH)
    engine = plait.Engine(model, layout=layout, optimizer=torch.optim.SGD, device="cpu")
    batch = {"input_ids": torch.arange(MICRO_BATCHES * LENGTH).view(MICRO_BATCHES, LENGTH) % 64}
    shares = []
    for _ in range(1 + STEPS):
        dist.barrier()
        began, worked = time.perf_counter(), time.thread_time()
        engine.step(batch)
        # A rank that waits sleeps, so its processor time is the time that it worked.
        times = torch.tensor([time.thread_time() - worked, time.perf_counter() - began])
        dist.all_reduce(times)
        shares.append(1 - (times[0] / times[1]).item())
    return median(shares[1:])


def main() -> None:
    print(f"{RANKS} ranks, {MICRO_BATCHES} micro-batches")
    for schedule, gain in GAINS.items():
        measured = plait.launch(idle_share, RANKS, schedule, device="cpu")
        print(f"{schedule:12} idle {measured:.1%}, in theory {(RANKS - 1) / (gain * MICRO_BATCHES + RANKS - 1):.1%}")


if __name__ == "__main__":
    main()

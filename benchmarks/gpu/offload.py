"""Full training of a model with the shape of Llama-2-7B, whose state of 100 GiB doesn't fit one GPU."""

import argparse
import logging
import time

import psutil
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import plait
from plait.config.layout import OFFLOADS

ROWS, LENGTH = 16, 2048


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.offload", description=__doc__)
    parser.add_argument("--offload", choices=OFFLOADS, default="auto")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    torch.manual_seed(0)
    with torch.device("cuda"):  # drawing the weights on the host would take minutes
        model = AutoModelForCausalLM.from_config(LlamaConfig(), dtype=torch.bfloat16)
    engine = plait.Engine(
        model,
        layout=plait.Layout(offload=options.offload),
        optimizer=lambda named: torch.optim.AdamW(named, lr=2e-5),
        clip=1.0,
    )
    batch = {"input_ids": torch.randint(model.config.vocab_size, (ROWS, LENGTH))}
    print(f"{torch.cuda.get_device_name()}, {model.num_parameters():,} parameters, {engine.layout}", flush=True)
    del model
    torch.cuda.reset_peak_memory_stats()
    for step in range(1, options.steps + 1):
        began, loss = time.perf_counter(), engine.step(batch).loss
        torch.cuda.synchronize()
        device, host = torch.cuda.max_memory_allocated() / 2**30, psutil.Process().memory_info().rss / 2**30
        speed = ROWS * LENGTH / (time.perf_counter() - began)
        print(f"step {step}: loss {loss:.3f}, {speed:.0f} tokens/s, {device:.1f} GiB, host {host:.1f} GiB", flush=True)


if __name__ == "__main__":
    main()

"""The longest row that trains on one GPU, for a model with the shape of Llama-3-8B, as the memory options add up."""

import argparse
import gc
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch

import plait
from benchmarks.gpu.workloads import LLAMA_8B, Workload
from plait.config.layout import OFFLOADS
from plait.resolve.auto_layout import TILE_TOKENS

SETTINGS: dict[str, dict[str, Any]] = {
    "recompute": {"tile_tokens": 0, "offload_activations": False, "recompute_attention": False},
    "tiles": {"tile_tokens": TILE_TOKENS["cuda"], "offload_activations": False, "recompute_attention": False},
    "offload": {"tile_tokens": TILE_TOKENS["cuda"], "offload_activations": True, "recompute_attention": False},
    "attention": {"tile_tokens": TILE_TOKENS["cuda"], "offload_activations": True, "recompute_attention": True},
}


def longest(fits: Callable[[int], bool], start: int, step: int, most: int) -> int:
    """Double the length from `start` until it fails or reaches `most`, and then bisect to within `step`."""
    good, bad, length = 0, None, min(start, most)
    while good < most and (bad is None or bad - good > step):
        if fits(length):
            good = length
        else:
            bad = length
        length = min(2 * good, most) if bad is None else good + max(1, (bad - good) // step // 2) * step
    return good


def longest_row(workload: Workload, layout: plait.Layout, start: int, step: int) -> int:
    """Return the most tokens of one row that a step takes, up to the workload's length, and print each trial."""
    engine = plait.Engine(
        workload.model(),
        layout=layout,
        lora={} if workload.lora else None,
        optimizer=lambda named: torch.optim.AdamW(named, lr=2e-5),
        clip=1.0,
    )

    def train(length: int) -> float:
        return engine.step({"input_ids": torch.randint(workload.config.vocab_size, (1, length))}).loss

    def fits(length: int) -> bool:
        gc.collect()  # the graph of a trial that has failed
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        try:
            loss = train(length)
        except torch.OutOfMemoryError:
            print(f"  {length:>9,} tokens: out of memory", flush=True)
            return False
        torch.cuda.synchronize()
        speed = length / (time.perf_counter() - began)
        device, host = torch.cuda.max_memory_allocated() / 2**30, psutil.Process().memory_info().rss / 2**30
        figures = f"loss {loss:.3f}, {speed:.0f} tokens/s, {device:.1f} GiB, host {host:.1f} GiB"
        print(f"  {length:>9,} tokens: {figures}", flush=True)
        return True

    train(step)  # the optimizer makes its state
    return longest(fits, start, step, workload.length)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.longest_row", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--lora", action="store_true", help="train adapters in place of all weights")
    parser.add_argument("--offload", choices=OFFLOADS, help="default: parameters, and none with --lora")
    parser.add_argument("--start", type=int, default=2**16, help="the first length to try (default: 65536)")
    parser.add_argument("--step", type=int, default=2**14, help="the result's precision (default: 16384)")
    parser.add_argument("--most", type=int, default=2**21, help="the last length to try (default: 2097152)")
    options = parser.parse_args()
    if min(options.start, options.step, options.most) < 2:
        parser.error("--start, --step and --most take at least 2 tokens")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    print(torch.cuda.get_device_name())
    workload = Workload(LLAMA_8B | {"max_position_embeddings": options.most}, 1, options.most, lora=options.lora)
    offload = options.offload or ("none" if options.lora else "parameters")
    for name in options.only:
        print(name, flush=True)
        layout = plait.Layout(offload=offload, recompute=1, **SETTINGS[name])
        print(f"{name}: the longest row has {longest_row(workload, layout, options.start, options.step):,} tokens")
        gc.collect()  # the engine, with its pinned memory


if __name__ == "__main__":
    main()

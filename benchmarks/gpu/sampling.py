"""Sample groups from a model of Llama-3.2-1B's shape, as GRPO does, against transformers' `generate`."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch

import plait
from benchmarks.gpu.workloads import LLAMA_1B, VOCABULARY, Workload
from benchmarks.grpo import Timings, table
from plait import fast_paths

PROMPT_LENGTH, GROUP_SIZE, MEAN_LENGTH, MAX_NEW_TOKENS = 256, 8, 128, 512
ENDS = VOCABULARY // MEAN_LENGTH
"""Fresh weights give all tokens about the same chance, so with this many EOS tokens the lengths are geometric."""
_OPTIONS = {
    **{"do_sample": True, "top_k": 0, "num_return_sequences": GROUP_SIZE, "max_new_tokens": MAX_NEW_TOKENS},
    **{"eos_token_id": [*range(ENDS)], "pad_token_id": 0, "use_cache": True},
}


def samplers(prompts: int, with_static_cache: bool) -> dict[str, Callable[[], torch.Tensor]]:
    """Each returns its completions' lengths. plait casts its fp32 master weights in each call, as between steps."""
    model = Workload(LLAMA_1B, prompts, PROMPT_LENGTH).model()
    engine = plait.Engine(model, optimizer=torch.optim.AdamW, precision="bf16")
    model.bfloat16().eval()
    ids = torch.randint(ENDS, VOCABULARY, (prompts, PROMPT_LENGTH), device="cuda")

    def with_plait() -> torch.Tensor:
        return engine.generate(ids, return_dict_in_generate=True, **_OPTIONS).lengths

    def with_stock(**options: Any) -> torch.Tensor:
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **_OPTIONS, **options)
        is_end = tokens[:, PROMPT_LENGTH:] < ENDS
        return (is_end.cumsum(1) - is_end.long() == 0).sum(1)

    # cuDNN would build a plan for each new length, which is slower.
    without_cudnn = torch.nn.attention.sdpa_kernel(
        [torch.nn.attention.SDPBackend.FLASH_ATTENTION, torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION]
    )
    found = {
        "plait": with_plait,
        "plait without CUDA graphs": fast_paths.disabled(fast_paths.FastPath.DECODE_GRAPH)(with_plait),
        "generate": without_cudnn(with_stock),
    }
    static = {"generate, compiled with a static cache": lambda: with_stock(cache_implementation="static")}
    return found | static if with_static_cache else found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.sampling", description=__doc__)
    parser.add_argument("--prompts", type=int, default=32, help="each gets 8 samples (default: 32)")
    parser.add_argument("--rounds", type=int, default=2, help="timed calls, after one untimed (default: 2)")
    parser.add_argument("--static-cache", action="store_true", help="also run generate's compiled decoding")
    options = parser.parse_args()
    if min(options.prompts, options.rounds) < 1:
        parser.error("--prompts and --rounds must be at least 1")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    timings: Timings = {}
    for name, sample in samplers(options.prompts, options.static_cache).items():
        sample().tolist()
        for _ in range(options.rounds):
            began = time.perf_counter()
            length = sample().double().mean().item()
            timings.setdefault(name, []).append((time.perf_counter() - began, length))
        print(f"  {name}: {timings[name][-1][0]:.2f} s", flush=True)
    print(f"{torch.cuda.get_device_name()}\n{table(timings)}")


if __name__ == "__main__":
    main()

"""Race a whole GRPO step against TRL's, and the sampling of groups against stock `generate`, on two CPU ranks."""

import argparse
import time
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from benchmarks import contestants, prompts
from benchmarks.contestants import DATA, KEEPS_PAGES, PLAIT
from benchmarks.prompts import GROUP_SIZE, LEARNING_RATE, PROMPTS_A_STEP
from benchmarks.runner import metrics_of
from benchmarks.workloads import RANKS, in_groups

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = {
    "GRPOTrainer": ("trl_grpo", "--micro-batch=4"),
    "GRPOTrainer, continuous batching": ("trl_grpo", "--micro-batch=4", "--continuous-batching"),
    "GRPOTrainer, two rows": ("trl_grpo", "--micro-batch=2"),
    "GRPOTrainer, eight rows": ("trl_grpo", "--micro-batch=8"),
    "GRPOTrainer, recompute": ("trl_grpo", "--micro-batch=4", "--recompute"),
}
_RECIPE = (
    *("train.objective=grpo", f"grpo.reward={prompts.__file__}:checksum", f"grpo.group_size={GROUP_SIZE}"),
    f"optimizer.lr={LEARNING_RATE}",
)
_SAMPLING = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP_SIZE}

Timings = dict[str, list[tuple[float, float]]]
"""For each contestant, the seconds of each call or step, and the mean length of its completions."""


def race_steps(peers: list[str], python: str, count: int, limit: int) -> Timings:
    steps = in_groups(prompts.prompts((1 + count) * PROMPTS_A_STEP), PROMPTS_A_STEP)
    line_up = [contestants.plait((*DATA, *_RECIPE, f"generate.max_new_tokens={limit}"))]
    line_up += [
        contestants.peer(name, (*PEERS[name], f"--max-new-tokens={limit}"), python, KEEPS_PAGES) for name in peers
    ]
    timings = {}
    for contestant in line_up:
        timed = metrics_of(contestant, MODEL, steps)[1:]
        timings[contestant.name] = [(step["seconds"], step["completion_length"]) for step in timed]
        seconds, peak = timed[-1]["seconds"], timed[-1]["peak_memory"] / 2**20
        print(f"  {contestant.name}: {seconds:.2f} s for the last step, and a peak of {peak:.0f} MiB", flush=True)
    return timings


def race_sampling(rounds: int, limit: int) -> Timings:
    """Stock `generate` has a whole model on each rank, and that rank's share of the prompts in one batch."""
    engine = plait.Engine(MODEL, layout=plait.Layout(data=RANKS), device="cpu")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = [row["prompt"] for row in prompts.prompts(2 * PROMPTS_A_STEP)][engine.rank :: RANKS]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

    def with_plait(**options: Any) -> torch.Tensor:
        return engine.generate(**inputs, local=True, return_dict_in_generate=True, **options).lengths

    def with_stock(**options: Any) -> torch.Tensor:
        is_end = model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :] == tokenizer.eos_token_id
        return (is_end.cumsum(1) - is_end.long() == 0).sum(1)

    samplers = {PLAIT: with_plait, "generate": with_stock}
    for sample in samplers.values():
        sample(do_sample=True, max_new_tokens=2)
    timings: Timings = {name: [] for name in samplers}
    for number in range(rounds):
        for name in reversed(samplers) if number % 2 else samplers:
            dist.barrier()
            began = time.perf_counter()
            length = samplers[name](max_new_tokens=limit, **_SAMPLING).double().mean()
            dist.all_reduce(length)
            timings[name].append((time.perf_counter() - began, float(length) / RANKS))
    return timings


def table(timings: Timings) -> str:
    """The contestants draw different samples, so the ratio is also given for equally many new tokens."""
    means = {name: [fmean(column) for column in zip(*own, strict=True)] for name, own in timings.items()}
    (own_seconds, own_length), lines = means[PLAIT], []
    for name, (seconds, length) in means.items():
        each = ", ".join(f"{took:.2f}" for took, _ in timings[name])
        lines.append(f"{name}: {seconds:.2f} s ({each}) for completions of {length:.1f} tokens")
        if name != PLAIT:
            ratio = seconds / own_seconds
            lines.append(f"  plait is {ratio:.2f}x as fast, and {ratio * own_length / length:.2f}x per new token")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.grpo", description=__doc__)
    parser.add_argument("--peers-python", required=True, help="a Python with requirements.txt installed")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=[*PEERS][:1], metavar="NAME")
    parser.add_argument("--parts", nargs="+", choices=["step", "sampling"], default=["step", "sampling"])
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one untimed (default: 3)")
    parser.add_argument("--rounds", type=int, default=2, help="timed calls of each sampler (default: 2)")
    parser.add_argument("--max-new-tokens", type=int, default=256, dest="limit", help="default: 256")
    options = parser.parse_args()
    if min(options.steps, options.rounds, options.limit) < 1:
        parser.error("--steps, --rounds and --max-new-tokens must be at least 1")
    if "step" in options.parts:
        timings = race_steps(options.peers, options.peers_python, options.steps, options.limit)
        print(f"a GRPO step\n{table(timings)}", flush=True)
    if "sampling" in options.parts:
        timings = plait.launch(lambda: race_sampling(options.rounds, options.limit), RANKS, device="cpu")
        print(f"sampling groups of {GROUP_SIZE}\n{table(timings)}")


if __name__ == "__main__":
    main()

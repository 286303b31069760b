"""Whether the ranks' resident memory stays flat over a GRPO run whose rows keep coming in new lengths."""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import psutil

import plait
from benchmarks.workloads import MODEL, RANKS

FIRST_STEP, MOST_GROWTH = 10, 0.05


def reward(completions: list[str], **_: Any) -> list[float]:
    return [len(set(completion)) for completion in completions]


def write_prompts(file: Path, count: int) -> None:
    rng, words = random.Random(0), (Path(__file__).parents[1] / "examples/openings.jsonl").read_text().split()
    words = [word for word in words if word.isalpha()]
    prompts = (" ".join(rng.choices(words, k=rng.randint(2, 24))) for _ in range(count))
    file.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def resident_mib() -> list[float]:
    """Of the ranks, which are the children of this process's fork server."""
    ranks = [rank for server in psutil.Process().children() for rank in server.children()]
    return [rank.memory_info().rss / 2**20 for rank in sorted(ranks, key=lambda rank: rank.pid)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    if options.steps <= FIRST_STEP:
        parser.error(f"--steps must be more than {FIRST_STEP}")
    resident: dict[int, list[float]] = {}

    def measure(metrics: dict[str, Any]) -> None:
        if (step := metrics["step"]) % FIRST_STEP == 0 or step == options.steps:
            resident[step] = resident_mib()
            each = ", ".join(f"{own:.0f}" for own in resident[step])
            print(f"after step {step:>3}: {each} MiB; peak so far {metrics['peak_memory'] / 2**20:.0f}", flush=True)

    print(f"resident memory: GRPO on {options.model}, ZeRO-3 on {RANKS} ranks")
    with tempfile.TemporaryDirectory() as folder:
        write_prompts(prompts := Path(folder, "prompts.jsonl"), RANKS * options.steps)
        recipe = {
            "model": {"name": options.model},
            "data": {"train": str(prompts)},
            "layout": {"data": RANKS, "zero": 3},
            "train": {"objective": "grpo", "batch_size": RANKS, "steps": options.steps, "device": "cpu"},
            "generate": {"max_new_tokens": 8},
            "grpo": {"reward": f"{__file__}:reward", "group_size": 4, "beta": 0.04},
            "output": {"dir": f"{folder}/run", "save_every": options.steps + 1},
        }
        plait.train(recipe, [measure])
    for rank, (first, last) in enumerate(zip(resident[FIRST_STEP], resident[options.steps], strict=True)):
        growth = last / first - 1
        print(f"rank {rank}: {first:.0f} to {last:.0f} MiB, {growth:+.1%}; the goal is within {MOST_GROWTH:.0%}")


if __name__ == "__main__":
    main()

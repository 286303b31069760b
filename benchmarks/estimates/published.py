"""The estimate for GPUs beside torchtitan's published runs of Llama, and how long a search for such a job takes."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.estimates.workloads import shaped
from plait.tools.planner.api import open_forecaster, resolve_layout
from plait.tools.planner.request import PlanRequest
from plait.training.recipes import read_recipe

LENGTH = 8192
LLAMAS = {
    "8B": shaped("llama", 4096, 14336, 32, 32, 128256, num_key_value_heads=8),
    "70B": shaped("llama", 8192, 28672, 80, 64, 128256, num_key_value_heads=8),
    "405B": shaped("llama", 16384, 53248, 126, 128, 128256, num_key_value_heads=8),
}
_SPLIT = "tensor=8 sequence_parallel=true recompute=1"
# The model, GPU, rows of a step and nearest layout, then tokens a second and GiB for each GPU. The sources are
# docs/performance.md (A100) and docs/benchmarks/llama3_h100_202412_torchtitan.md of github.com/pytorch/torchtitan.
PUBLISHED = [
    ("8B", "a100", 64, "data=64 recompute=0.5 micro_batch_tokens=8192", 2904, None),
    ("70B", "a100", 64, "data=64 recompute=1 micro_batch_tokens=8192", 331, None),
    ("8B", "h100", 16, "data=8 recompute=0.5 micro_batch_tokens=16384", 6667, 77.0),
    ("8B", "h100", 256, "data=128 recompute=0.5 micro_batch_tokens=16384", 6514, 62.0),
    ("70B", "h100", 512, f"data=32 {_SPLIT} micro_batch_tokens=131072", 829, 71.9),
    ("405B", "h100", 256, f"data=8 {_SPLIT} pipeline=8 micro_batch_tokens=32768", 100, 82.5),
    (
        "405B",
        "h100",
        256,
        f"data=8 {_SPLIT} pipeline=8 pipeline_schedule=interleaved micro_batch_tokens=32768",
        128,
        72.7,
    ),
]
SEARCHES = [("70B", 128, 64), ("405B", 2048, 1024)]


def settings(folder: Path, model: str, rows: int) -> list[str]:
    (folder / model).mkdir(exist_ok=True)
    (folder / model / "config.json").write_text(json.dumps(LLAMAS[model]))
    return [f"model.name={folder / model}", f"train.batch_size={rows}", f"data.max_length={LENGTH}"]


def compare(folder: Path) -> None:
    print("for each GPU, estimated (published)")
    for model, gpu, rows, layout, speed, memory in PUBLISHED:
        recipe = read_recipe(
            None, [*settings(folder, model, rows), *(f"layout.{word}" for word in f"zero=3 {layout}".split())]
        )
        forecaster, _ = open_forecaster(PlanRequest.of(recipe, None, None, gpu))
        found = forecaster(resolve_layout(recipe.layout.as_layout(), forecaster))
        own = rows * LENGTH / found.step_seconds / found.layout.ranks
        print(
            f"{model:>4} {gpu} {own:5.0f} ({speed}) tokens/s, {found.memory.peak / 2**30:.1f} ({memory}) GiB: {layout}"
        )


def time_searches(folder: Path) -> None:
    for model, rows, ranks in SEARCHES:
        words = [*settings(folder, model, rows), "--ranks", str(ranks), "--memory", "80GiB", "--json"]
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "plait", "plan", *words], check=True, capture_output=True)
        print(f"{model:>4} on {ranks} ranks is planned in {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="plait-estimates-") as name:
        compare(Path(name))
        time_searches(Path(name))

"""The estimate for GPUs beside runs that torchtitan, NeMo Automodel and Axolotl have published, and a search's time."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.estimates.workloads import shaped
from plait.config.layout import Layout, format_layout
from plait.tools.planner.api import open_forecaster, resolve_layout
from plait.tools.planner.request import PlanRequest
from plait.training.recipes import read_recipe

LLAMAS = {
    "8B": shaped("llama", 4096, 14336, 32, 32, 128256, num_key_value_heads=8),
    "70B": shaped("llama", 8192, 28672, 80, 64, 128256, num_key_value_heads=8),
    "405B": shaped("llama", 16384, 53248, 126, 128, 128256, num_key_value_heads=8),
}
_MANY_EXPERTS = {"num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
MIXTURES = {
    "Qwen3-30B-A3B": shaped("qwen3_moe", 2048, 6144, 48, 32, 151936, moe_intermediate_size=768, **_MANY_EXPERTS),
    "Mixtral-8x7B": shaped("mixtral", 4096, 14336, 32, 32, 32000, num_key_value_heads=8, num_local_experts=8),
    # transformers' defaults are these two models' sizes.
    "gpt-oss-120b": {"model_type": "gpt_oss"},
    "DeepSeek-V3": {"model_type": "deepseek_v3"},
}
_GEMMA = {"num_key_value_heads": 16, "head_dim": 256, "sliding_window": 1024, "final_logit_softcapping": 30.0}
_GEMMA |= {"num_global_key_value_heads": 4, "global_head_dim": 512, "attention_k_eq_v": True}
_GEMMA |= {"hidden_size_per_layer_input": 0, "tie_word_embeddings": True}
MODELS = LLAMAS | MIXTURES | {"Gemma-4-31B": shaped("gemma4_text", 5376, 21504, 60, 32, 262144, **_GEMMA)}
LENGTHS = {"Gemma-4-31B": 2048} | dict.fromkeys(LLAMAS, 8192) | dict.fromkeys(MIXTURES, 4096)
_SPLIT = "tensor=8 sequence_parallel=true recompute=1"
_INTERLEAVED = "pipeline=4 pipeline_schedule=interleaved"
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
    # These are from docs/performance-summary.md of github.com/NVIDIA-NeMo/Automodel.
    ("Qwen3-30B-A3B", "h100", 512, "data=8 expert=8 recompute=1 micro_batch_tokens=16384", 12040, None),
    ("gpt-oss-120b", "h100", 512, "data=64 expert=64 recompute=1 micro_batch_tokens=8192", 7626, None),
    ("DeepSeek-V3", "h100", 512, f"data=64 expert=64 {_INTERLEAVED} recompute=1 micro_batch_tokens=4096", 1002, None),
]
SEARCHES = [
    ("70B", 128, 64),
    ("405B", 2048, 1024),
    ("Qwen3-30B-A3B", 512, 8),
    ("Mixtral-8x7B", 512, 64),
    ("gpt-oss-120b", 512, 64),
    ("DeepSeek-V3", 512, 256),
]
# The model, the memory of a card, and further settings. Gemma's are those of examples/gemma4/31b-qlora.yaml in
# github.com/axolotl-ai-cloud/axolotl, for which the README beside it gives 25.2 GiB.
_FRUGAL = "layout.recompute=1 layout.micro_batch_tokens=2048 data.max_length=2048"
_TENSOR = "layout.tensor=2 layout.sequence_parallel=true"
QLORA = [
    ("8B", "12GiB", _FRUGAL),
    ("70B", "24GiB", f"{_FRUGAL} layout.data=2 layout.offload=parameters"),
    ("70B", "24GiB", f"{_FRUGAL} {_TENSOR} layout.offload_activations=false"),
    ("70B", "24GiB", f"{_FRUGAL} {_TENSOR} layout.offload_activations=true"),
    ("70B", "24GiB", f"{_FRUGAL} {_TENSOR} layout.micro_batch_tokens=512 data.max_length=512"),
    ("Gemma-4-31B", "80GiB", f"{_FRUGAL} model.lora.rank=16 optimizer.name=adamw8bit"),
]


def settings(folder: Path, model: str, rows: int) -> list[str]:
    (folder / model).mkdir(exist_ok=True)
    (folder / model / "config.json").write_text(json.dumps(MODELS[model] | {"dtype": "bfloat16"}))
    return [f"model.name={folder / model}", f"train.batch_size={rows}", f"data.max_length={LENGTHS[model]}"]


def compare(folder: Path) -> None:
    print("for each GPU, estimated (published)")
    for model, gpu, rows, layout, speed, memory in PUBLISHED:
        recipe = read_recipe(
            None, [*settings(folder, model, rows), *(f"layout.{word}" for word in f"zero=3 {layout}".split())]
        )
        forecaster, _ = open_forecaster(PlanRequest.of(recipe, None, None, gpu))
        found = forecaster(resolve_layout(recipe.layout.as_layout(), forecaster))
        own = rows * LENGTHS[model] / found.step_seconds / found.layout.ranks
        peak = found.memory.peak / 2**30
        print(f"{model:>13} {gpu} {own:5.0f} ({speed}) tokens/s, {peak:.1f} ({memory}) GiB: {layout}")


def qlora(folder: Path) -> None:
    for model, memory, words in QLORA:
        own = ["model.lora=true", "model.quantize=nf4", f"layout.device_memory={memory}", *words.split()]
        recipe = read_recipe(None, [*settings(folder, model, 8), *own])
        forecaster, _ = open_forecaster(PlanRequest.of(recipe, None, None, "h100"))
        found = forecaster(layout := resolve_layout(recipe.layout.as_layout(), forecaster)).memory
        sizes = found.tensors._asdict() | {"peak": found.peak, "host": found.host}
        listed = ", ".join(f"{kind} {size / 2**30:.2f}" for kind, size in sizes.items())
        print(f"{model:>13} {'fits' if forecaster.fits(layout) else 'exceeds'} {memory}: {listed}: {words}")


def time_searches(folder: Path) -> None:
    for model, rows, ranks in SEARCHES:
        words = [*settings(folder, model, rows), "--ranks", str(ranks), "--memory", "80GiB", "--json"]
        began = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "plait", "plan", *words], check=True, capture_output=True)
        seconds, best = time.perf_counter() - began, json.loads(done.stdout)["layouts"][0]
        speed, layout = rows * LENGTHS[model] / best["step_seconds"] / ranks, format_layout(Layout(**best["layout"]))
        print(f"{model:>13} on {ranks} ranks is planned in {seconds:.1f} s, at {speed:.0f} tokens/s each: {layout}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="plait-estimates-") as name:
        compare(Path(name))
        qlora(Path(name))
        time_searches(Path(name))

"""The models, rows and layouts that the estimate is held against."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.estimates.measuring import STEPS
from benchmarks.workloads import IGNORE, MODEL, SMOLLM2


@dataclass(frozen=True)
class Workload:
    model: str | dict[str, Any]
    """A hub name, or a config to draw fresh weights for."""
    rows: int
    length: int
    layouts: Sequence[str]
    settings: Sequence[str] = ()
    is_ragged: bool = False
    """Whether rows have from a quarter of the length to all of it, and targets only in their second half."""

    def written_to(self, folder: Path) -> list[str]:
        """Returns the settings."""
        folder.mkdir(parents=True, exist_ok=True)
        rng = random.Random(0)
        rows = (self._row(rng) for _ in range(self.rows * (STEPS + 1)))
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        words = [f"data.train={folder / 'rows.jsonl'}", f"train.batch_size={self.rows}", "train.device=cpu"]
        words += self.settings
        if isinstance(self.model, str):
            return [*words, f"model.name={self.model}"]
        (folder / "config.json").write_text(json.dumps(self.model | {"bos_token_id": 1, "eos_token_id": 2}))
        return [*words, f"model.name={folder}", "model.pretrained=false"]

    def _row(self, rng: random.Random) -> dict[str, list[int]]:
        ids = rng.choices(range(4000), k=rng.randint(self.length // 4, self.length) if self.is_ragged else self.length)
        prompt = len(ids) // 2 * self.is_ragged
        return {"input_ids": ids, "labels": [IGNORE] * prompt + ids[prompt:]}


def shaped(kind: str, width: int, inner: int, blocks: int, heads: int, vocabulary: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": blocks, "vocab_size": vocabulary}
    return {"model_type": kind, "num_attention_heads": heads, **sizes, **more}


EACH_AXIS = [
    "data=2 zero=1",
    "data=2 zero=2 micro_batch_tokens=128",
    "data=2 zero=3 recompute=1 micro_batch_tokens=256",
    "data=2 offload=parameters",
    "tensor=2",
    "tensor=2 sequence_parallel=true recompute=1",
    "pipeline=2 micro_batch_tokens=128",
    "pipeline=2 pipeline_schedule=interleaved",
]
ALL = [
    *EACH_AXIS,
    "data=2 zero=0",
    "data=2 zero=3",
    "data=2 zero=1 recompute=0.5",
    "data=2 offload=optimizer",
    "pipeline=2 pipeline_schedule=gpipe micro_batch_tokens=128",
    "pipeline=2 pipeline_schedule=zero-bubble micro_batch_tokens=128",
    "data=1",
    "tensor=4 tensor_mode=2d",
    "data=2 tensor=2 zero=3",
    "data=2 pipeline=2 zero=2 micro_batch_tokens=128",
    "data=4 replicas=2 zero=3",
]
EXPERT_PARALLEL = [
    "data=2 expert=2 zero=0",
    "data=2 expert=2 zero=1",
    "data=2 expert=2 zero=3 recompute=1 micro_batch_tokens=256",
    "data=2 expert=2 offload=parameters",
    "data=4 expert=2 zero=2",
    "data=2 expert=2 tensor=2",
    "data=2 expert=2 pipeline=2 micro_batch_tokens=128",
]

FITTED = {
    "distilgpt2": Workload(MODEL, 4, 128, ALL),
    "llama": Workload(shaped("llama", 384, 1024, 10, 6, 8000, num_key_value_heads=2), 8, 256, ALL),
    "mixtral": Workload(shaped("mixtral", 384, 768, 4, 6, 8000, num_key_value_heads=2), 8, 128, EACH_AXIS),
}
"""The estimate's constants were set by runs of these."""

_QWEN3 = shaped("qwen3", 256, 768, 12, 4, 12000, num_key_value_heads=2, head_dim=64)
_OLMOE = shaped("olmoe", 384, 384, 5, 6, 16000, num_experts=12, num_experts_per_tok=3)
_QWEN3_MOE = shaped("qwen3_moe", 256, 768, 4, 4, 8000, moe_intermediate_size=192, num_experts=33, num_experts_per_tok=4)
TRIED = {
    "full-rows": Workload(shaped("llama", 256, 768, 6, 4, 4000, num_key_value_heads=2), 8, 128, []),
    "instructions": Workload(shaped("gpt_neox", 256, 1024, 4, 4, 16000), 8, 128, [], is_ragged=True),
    "lora": Workload(_QWEN3 | {"num_hidden_layers": 6}, 4, 256, [], ["model.lora.rank=8"], is_ragged=True),
}
"""Small enough that all their layouts can be run in a minute."""
HELD_OUT = {
    "neox": Workload(shaped("gpt_neox", 512, 2048, 6, 8, 50304), 8, 96, ALL, is_ragged=True),
    "qwen3": Workload(_QWEN3, 4, 384, ALL),
    "olmoe": Workload(_OLMOE, 4, 128, EACH_AXIS),
    "qwen3-moe": Workload(_QWEN3_MOE | {"num_key_value_heads": 2}, 8, 128, [*EACH_AXIS, *EXPERT_PARALLEL]),
    "smollm2": Workload(SMOLLM2, 4, 48, [*EACH_AXIS[:5], "pipeline=2 micro_batch_tokens=48"]),
    "smollm2-lora": Workload(SMOLLM2, 4, 64, ["data=2 zero=1", "tensor=2 recompute=1"], ["model.lora.rank=8"]),
    # Few tokens, since a core without instructions for bf16 takes thirty times as long.
    "qwen3-bf16": Workload(_QWEN3, 2, 32, ["data=2 zero=1", "data=2 zero=3"], ["train.precision=bf16"]),
}

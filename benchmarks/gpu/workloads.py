"""The models and rows of the GPU races. Weights are fresh, so nothing is downloaded."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.workloads import IGNORE, ROW_LENGTH, Row, instruction_rows

VOCABULARY = 128256
LORA_RANK = 8

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_BOTH = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192, "use_cache": False}


@dataclass(frozen=True)
class Workload:
    sizes: dict[str, Any]
    sequences: int
    length: int
    """The rows of a step fit into `sequences` of this length."""
    is_ragged: bool = False
    lora: bool = False

    def model(self) -> Any:
        torch.manual_seed(0)
        with torch.device("cuda"):
            config = LlamaConfig(vocab_size=VOCABULARY, **_BOTH | self.sizes)
            return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if self.lora else torch.float32)

    def steps(self, count: int) -> list[list[Row]]:
        if not self.is_ragged:
            rng = random.Random(0)
            ids = [[rng.choices(range(VOCABULARY), k=self.length) for _ in range(self.sequences)] for _ in range(count)]
            return [[{"input_ids": row, "labels": row} for row in step] for step in ids]
        room = 0.995 * self.sequences * self.length
        rows, steps = instruction_rows(count * self.sequences * self.length * 4 // ROW_LENGTH), []
        for _ in range(count):
            taken = len(list(takewhile(room.__ge__, accumulate(len(row["input_ids"]) for row in rows))))
            steps.append(rows[:taken])
            del rows[:taken]
        return steps

    def flops(self, rows: list[Row]) -> float:
        """Of the products that these rows need: none for padding, the head on prompts or attention's masked half."""
        width, layers = self.sizes["hidden_size"], self.sizes["num_hidden_layers"]
        keys = width * _BOTH["num_key_value_heads"] // _BOTH["num_attention_heads"]
        body = layers * width * (2 * width + 2 * keys + 3 * self.sizes["intermediate_size"])
        per_weight = 4 if self.lora else 6
        total = 0.0
        for row in rows:
            tokens, targets = len(row["input_ids"]), sum(label != IGNORE for label in row["labels"][1:])
            total += per_weight * (body * tokens + VOCABULARY * width * targets) + 6 * layers * width * tokens**2
        return total

    def packed(self, rows: list[Row], batch_size: int, positions: bool = False) -> list[dict[str, torch.Tensor]]:
        """A step's micro-batches for a peer: packed, the longest rows first, and all of one shape."""
        sequences: list[list[Row]] = [[] for _ in range(self.sequences)]
        room = [self.length] * self.sequences
        for row in sorted(rows, key=lambda row: -len(row["input_ids"])):
            sequence = next(sequence for sequence, left in enumerate(room) if left >= len(row["input_ids"]))
            sequences[sequence].append(row)
            room[sequence] -= len(row["input_ids"])
        for sequence, left in zip(sequences, room, strict=True):
            sequence.append({"input_ids": [0] * left, "labels": [IGNORE] * left})

        def column(values: Callable[[Row], Any]) -> tuple[torch.Tensor, ...]:
            return torch.tensor([[each for row in sequence for each in values(row)] for sequence in sequences]).split(
                batch_size
            )

        columns = {key: column(lambda row, key=key: row[key]) for key in ("input_ids", "labels")}
        if self.is_ragged or positions:  # otherwise they would only cost a compiled peer a mask
            columns["position_ids"] = column(lambda row: range(len(row["input_ids"])))
        return [dict(zip(columns, micro, strict=True)) for micro in zip(*columns.values(), strict=True)]


WORKLOADS = {
    "full": Workload(LLAMA_1B, sequences=32, length=2048),
    "instructions": Workload(LLAMA_1B, sequences=256, length=ROW_LENGTH, is_ragged=True),
    "lora": Workload(LLAMA_8B, sequences=8, length=4096, lora=True),
}

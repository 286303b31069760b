"""A plain Trainer script, for `benchmarks.startup`: load a tokenizer, a model and a JSONL file, tokenize, and train."""

import json
import sys
import time
from pathlib import Path
from typing import Any

# Other races need these in the peers' environment. Trainer and peft would import them just because they are there.
sys.modules.update(deepspeed=None, bitsandbytes=None)

from transformers import (  # noqa: E402
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


class Clock(TrainerCallback):
    def on_train_begin(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        if state.is_world_process_zero:
            print("clock", time.monotonic(), flush=True)

    on_step_end = on_train_begin


def main(name: str, data: str, output: str, rows_per_rank: str, lora_rank: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    if int(lora_rank):
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=int(lora_rank), target_modules="all-linear", task_type="CAUSAL_LM"))
    texts = [row["prompt"] + row["completion"] for row in map(json.loads, Path(data).read_text().splitlines())]
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts).input_ids]
    arguments = TrainingArguments(
        output,
        per_device_train_batch_size=int(rows_per_rank),
        use_cpu=True,
        ddp_find_unused_parameters=False,
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), train_dataset=rows, callbacks=[Clock()]).train()


if __name__ == "__main__":
    main(*sys.argv[1:])

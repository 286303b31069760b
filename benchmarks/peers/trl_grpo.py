"""GRPO with TRL's GRPOTrainer, which samples with transformers."""

from typing import Any

import torch
import torch.distributed as dist
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from benchmarks.peers.common import Metrics, parser_for, read_steps
from benchmarks.peers.trainer import MetricsWriter, training_arguments
from benchmarks.prompts import GROUP_SIZE, LEARNING_RATE, checksum


class LengthsWriter(MetricsWriter):
    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.metrics.stepped(logs["loss"], completion_length=logs["completions/mean_length"])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--max-new-tokens", type=int, required=True)
    parser.add_argument("--recompute", action="store_true", help="activation checkpointing, which is TRL's default")
    parser.add_argument("--continuous-batching", action="store_true", help="transformers' own, in place of generate")
    options = parser.parse_args()

    steps, tokenizer = read_steps(options), AutoTokenizer.from_pretrained(options.model)
    dataset = Dataset.from_list([row for step in steps for row in step])
    for row in (row for step in steps for row in step):
        row["input_ids"] = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
    options.rows_per_step *= GROUP_SIZE
    config = GRPOConfig(
        **training_arguments(options, len(steps)) | {"learning_rate": LEARNING_RATE, "use_cache": True},
        num_generations=GROUP_SIZE,
        max_completion_length=options.max_new_tokens,
        shuffle_dataset=False,
        use_transformers_continuous_batching=options.continuous_batching,
        transformers_continuous_batching_config={"max_memory_percent": 0.1},  # the ranks share one memory
    )
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, attn_implementation="sdpa")
    trainer = GRPOTrainer(model, checksum, config, train_dataset=dataset, processing_class=tokenizer)
    trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
    trainer.add_callback(LengthsWriter(Metrics(options.output, steps)))
    trainer.train()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""The models and rows that contestants train on. Rows have ids, and unshifted labels with -100 for "no target"."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

Row = dict[str, Any]
"""If it has a `record`, the contestants get that in its place, and must come to the same ids."""

MODEL = "distilbert/distilgpt2"
EOS = 50256  # also the vocabulary's last id
SMOLLM2, SMOLLM2_VOCABULARY = "HuggingFaceTB/SmolLM2-135M", 49152
QLORA_MODEL, LORA_RANK = "HuggingFaceTB/SmolLM2-360M", 16
MIXTURE_VOCABULARY = SHALLOW_VOCABULARY = 4096
ROW_LENGTH, LONG_ROW_LENGTH = 256, 8192
ROWS_PER_STEP = 8
RANKS = 2
LEARNING_RATE = 2e-5
IGNORE = -100

# Mean and standard deviation of log(length in GPT-2 tokens), fitted to 172 of Self-Instruct's 175 seed tasks
# (github.com/yizhongw/self-instruct, the set Alpaca grew from). The completion's length includes its EOS.
# Cut at 256 tokens, the real rows average 101 tokens (sd 68, 54% targets) and the fit's 99 (sd 72, 55%).
# GSM8K's rows are longer and more even (150 tokens, sd 50, 62% targets): race such data with --instructions.
PROMPT_LOG_LENGTH = (3.43, 0.89)
COMPLETION_LOG_LENGTH = (3.36, 1.39)

FIELD_PAIRS = (("prompt", "completion"), ("question", "answer"), ("inputs", "targets"), ("instruction", "output"))


def distilgpt2(folder: Path) -> str:
    return MODEL


def distilgpt2_without_dropout(folder: Path) -> str:
    """As today's models are. The peers then get torch's fused attention on the CPU."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    for part in (model, AutoTokenizer.from_pretrained(MODEL)):
        part.save_pretrained(folder / "distilgpt2")
    return str(folder / "distilgpt2")


def smollm2(folder: Path) -> str:
    return SMOLLM2


def larger_smollm2(folder: Path) -> str:
    return QLORA_MODEL


def with_adapter(model: Callable[[Path], str], folder: Path) -> str:
    """The model in its files' dtype, and in MODEL-adapter a fresh LoRA, so that all contestants start from one."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, copy = model(folder), folder / "base"
    for part in (AutoModelForCausalLM.from_pretrained(name, dtype="auto"), AutoTokenizer.from_pretrained(name)):
        part.save_pretrained(copy)
    torch.manual_seed(0)
    config = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    get_peft_model(AutoModelForCausalLM.from_pretrained(copy), config).save_pretrained(f"{copy}-adapter")
    return str(copy)


def fresh_llama(folder: Path) -> str:
    """77M parameters, with heads that two ranks can share and a head that isn't tied, as torch's styles need."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 4}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=50304, num_hidden_layers=8, **sizes)).save_pretrained(folder / "llama")
    return str(folder / "llama")


def fresh_hybrid(folder: Path) -> str:
    """Qwen3.5-0.8B at half its width and a third of its depth, with its heads' sizes: 68M parameters.

    Three of four layers have the gated delta rule, and the tied head has about a third of the parameters, as there.
    """
    import torch
    from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

    sizes = {"vocab_size": 50304, "hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 8}
    attention = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256}
    delta_rule = {"linear_num_key_heads": 8, "linear_num_value_heads": 8}
    config = Qwen3_5TextConfig(tie_word_embeddings=True, **sizes, **attention, **delta_rule)
    torch.manual_seed(0)
    Qwen3_5ForCausalLM(config).save_pretrained(folder / "hybrid")
    return str(folder / "hybrid")


def fresh_mixture(folder: Path) -> str:
    """Qwen3-30B-A3B at a quarter of its width, with 4 of its 48 layers: 160M parameters, of which 19M are active.

    Each token takes 8 of 128 experts. The experts have 94% of the parameters (95% there), and the head has 13% of a
    token's products (10% there), which is why the vocabulary is small.
    """
    import torch
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"vocab_size": MIXTURE_VOCABULARY, "hidden_size": 512, "num_hidden_layers": 4}
    attention = {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 64}
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 192, "norm_topk_prob": True}
    torch.manual_seed(0)
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes, **attention, **experts))
    # Stacked, so that converting keys adds nothing to anyone's peak.
    model.save_pretrained(folder / "mixture", save_original_format=False)
    return str(folder / "mixture")


def shallow_smollm2(folder: Path, heads: int = 9) -> str:
    """Two of SmolLM2-135M's 30 layers, with fresh weights. Other numbers of `heads` leave all weights their shapes.

    The head has about a tenth of a long row's products, as there, which is why the vocabulary is small.
    """
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": SHALLOW_VOCABULARY, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 2}
    attention = {"num_attention_heads": heads, "num_key_value_heads": heads // 3, "rope_theta": 100000.0}
    others = {"max_position_embeddings": LONG_ROW_LENGTH, "tie_word_embeddings": True, "initializer_range": 1 / 24}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**sizes, **attention, **others)).save_pretrained(folder / "smollm2")
    return str(folder / "smollm2")


def full_rows(count: int, last_id: int = EOS, length: int = ROW_LENGTH) -> list[Row]:
    rng = random.Random(0)
    return [dict.fromkeys(("input_ids", "labels"), rng.choices(range(last_id), k=length)) for _ in range(count)]


def instruction_rows(count: int, last_id: int = EOS) -> list[Row]:
    rng = random.Random(0)
    rows: list[Row] = []
    while len(rows) < count:
        prompt = max(1, round(rng.lognormvariate(*PROMPT_LOG_LENGTH)))
        completion = max(2, round(rng.lognormvariate(*COMPLETION_LOG_LENGTH)))
        if prompt < ROW_LENGTH:  # otherwise the cut would leave no target
            ids = rng.choices(range(last_id), k=prompt + completion - 1)
            rows.append(_row(ids[:prompt], [*ids[prompt:], last_id]))
    return rows


def rows_from_file(path: Path, count: int, model: str) -> list[Row]:
    """Tokenize the first `count` usable records of a JSON or JSON Lines file of instructions."""
    from transformers import AutoTokenizer  # slow to import, and only needed here

    tokenizer = AutoTokenizer.from_pretrained(model)
    rows: list[Row] = []
    text = path.read_text(encoding="utf-8")
    records = json.loads(text) if path.suffix == ".json" else map(json.loads, filter(str.strip, text.split("\n")))
    for number, record in enumerate(records, 1):
        fields = next((pair for pair in FIELD_PAIRS if all(name in record for name in pair)), None)
        if fields is None:
            raise SystemExit(f"{path}, record {number}: expected one of the field pairs {FIELD_PAIRS}")
        prompt = tokenizer.encode("".join(f"{record[name]}\n" for name in (fields[0], "input") if record.get(name)))
        if len(prompt) < ROW_LENGTH:
            rows.append(_row(prompt, [*tokenizer.encode(record[fields[1]]), tokenizer.eos_token_id]))
        if len(rows) == count:
            return rows
    raise SystemExit(f"{path} has {len(rows)} usable rows, and the race needs {count}")


def in_groups(rows: list[Row], size: int) -> list[list[Row]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _row(prompt: list[int], completion: list[int]) -> Row:
    return {
        "input_ids": (prompt + completion)[:ROW_LENGTH],
        "labels": ([IGNORE] * len(prompt) + completion)[:ROW_LENGTH],
    }

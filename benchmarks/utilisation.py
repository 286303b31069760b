"""The two sides of model FLOPs utilisation: what rows need, and the best that this machine does."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.workloads import IGNORE, RANKS, Row
from plait.compat import onednn_linear

_SHAPES = ((1024, 768, 3072), (1024, 1024, 1024), (2048, 2048, 2048))
_SECONDS_A_TRIAL = 0.3


def model_flops(model: str, rows: list[Row], is_frozen: bool = False) -> float:
    """Of the products that these rows need: none for padding, recompute, the head on prompts or the masked half."""
    config = AutoConfig.from_pretrained(model).get_text_config()
    with torch.device("meta"):
        body = AutoModelForCausalLM.from_config(config).base_model
    layers = [module for module in body.modules() if not isinstance(module, torch.nn.Embedding)]
    weights = sum(each.numel() for layer in layers for each in layer.parameters(recurse=False) if each.ndim == 2)
    if stacked := sum(each.numel() for name, each in body.named_parameters() if ".experts." in name):
        weights += stacked * config.num_experts_per_tok // config.num_experts
    attending = config.num_hidden_layers - (getattr(config, "layer_types", None) or []).count("linear_attention")
    queries = config.num_attention_heads * config.head_dim if hasattr(config, "head_dim") else config.hidden_size
    total = 0.0
    for row in rows:
        tokens, targets = len(row["input_ids"]), sum(label != IGNORE for label in row["labels"][1:])
        head, attention = config.vocab_size * config.hidden_size * targets, attending * queries * tokens**2
        total += (4 if is_frozen else 6) * (weights * tokens + head) + 6 * attention + row.get("vision_flops", 0)
    return total


def best_product_rate() -> float:
    """FLOPs a second in fp32 with a core busy for each rank, by torch's default or oneDNN, whichever is faster."""
    products = (torch.nn.functional.linear, lambda states, weight: onednn_linear(states, weight, None))
    with ThreadPoolExecutor(RANKS, initializer=torch.set_num_threads, initargs=(1,)) as cores:
        return max(sum(cores.map(partial(_rate, each), [shape] * RANKS)) for each in products for shape in _SHAPES)


def _rate(product: Callable[..., torch.Tensor], shape: tuple[int, int, int]) -> float:
    rows, inner, columns = shape
    states, weight = torch.randn(rows, inner), torch.randn(columns, inner)
    product(states, weight)
    started, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _SECONDS_A_TRIAL:
        product(states, weight)
        count += 1
    return 2 * rows * inner * columns * count / seconds

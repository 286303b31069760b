"""What a row costs a model, by which `data/packing.py` balances ranks and micro-batches."""

from collections import defaultdict
from math import inf
from typing import Any

from plait.config.layout import Layout
from plait.data.packing import RowCost
from plait.kernels.attention import VARLEN_ATTENTION
from plait.resolve.memory.stats import ATTENTION_SLOWDOWN, ModelStats
from plait.resolve.probe.runner import ExecutionConfig


def row_cost(stats: ModelStats, execution: ExecutionConfig, exchanges_tokens: bool, layout: Layout) -> RowCost:
    count = len(stats.blocks)
    own = stats.by_pipeline_rank(Layout(), starts=tuple(range(count)))[0]
    # Where data ranks send their tokens to each other's experts, the experts' work doesn't go with the rows.
    body = max(1.0, own.blocks.matmul_weights - own.blocks.routed_weights * exchanges_tokens)
    # Other implementations get a window as a mask, and compute all that it hides.
    windows = attention_windows(stats.model.config, count) if execution.attention == VARLEN_ATTENTION else [inf] * count
    attention: dict[float, float] = defaultdict(float)
    for window, stage in zip(windows, own.stages, strict=False):
        attention[window] += ATTENTION_SLOWDOWN[stats.device] * stage.blocks.attention_macs / body
    # The chunked head runs only at targets, so a target costs more than another token.
    head = stats.model.get_input_embeddings().weight.numel() if execution.backbone else 0
    return RowCost(head / body, tuple(attention.items()), stats.image_token_cost(layout) / body)


def attention_windows(config: Any, layers: int) -> list[float]:
    """Return how many keys a query far into a row sees in each layer, on average. It is infinite for full attention."""
    text = config.get_text_config(decoder=True)
    sliding, chunk = (getattr(text, key, None) or inf for key in ("sliding_window", "attention_chunk_size"))
    kinds = getattr(text, "layer_types", None) or ()
    if len(kinds) != layers:
        return [min(sliding, chunk / 2)] * layers
    return [sliding if "sliding" in kind else chunk / 2 if "chunked" in kind else inf for kind in kinds]

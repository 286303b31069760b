"""What a row costs a model, for `data/packing.py` to balance ranks and micro-batches by, and for `mfu`."""

from collections import defaultdict
from itertools import dropwhile
from math import inf
from typing import Any

from plait.config.layout import Layout
from plait.data.packing import RowCost
from plait.kernels.attention import VARLEN_ATTENTION
from plait.resolve.memory.counts import Counts
from plait.resolve.memory.dry_pass import Work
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


def row_flops(stats: ModelStats) -> tuple[RowCost, RowCost]:
    """Return the FLOPs of the matmuls that a row needs in forward, and in backward, whatever the layout and kernels.

    There are none for recomputation, for what a mask hides, or for the gradients of what is frozen.
    """
    count = len(stats.blocks)
    own = stats.by_pipeline_rank(Layout(), starts=tuple(range(count)))[0]
    windows = attention_windows(stats.model.config, count)
    blocks = [(window, stage.blocks) for window, stage in zip(windows, own.stages, strict=False)]
    head, tower = own.head or Counts(), stats.tower.work if stats.tower else Work()
    trains_inputs = own.table.trained or (own.vision and own.vision.trained)
    reached = list(dropwhile(lambda block: not (trains_inputs or block[1].trained), blocks))

    def attention(of: list[tuple[float, Counts]], flops: int) -> tuple[tuple[float, float], ...]:
        return tuple((size, sum(flops * own.causal_macs for its, own in of if its == size)) for size in set(windows))

    forward = RowCost(
        token=2 * own.blocks.matmul_weights,
        target=2 * head.matmul_weights,
        attention=attention(blocks, 2),
        image_token=2 * (tower.products + tower.attention),
    )
    backward = RowCost(
        token=2 * sum(block.matmul_weights + block.wgrad_weights for _, block in reached),
        target=2 * (head.matmul_weights + head.wgrad_weights),
        attention=attention(reached, 4),
        image_token=2 * (tower.backward_products + tower.backward_attention),
    )
    return forward, backward


def attention_windows(config: Any, layers: int) -> list[float]:
    """Return how many keys a query far into a row sees in each layer, on average. It is infinite for full attention."""
    text = config.get_text_config(decoder=True)
    sliding, chunk = (getattr(text, key, None) or inf for key in ("sliding_window", "attention_chunk_size"))
    kinds = getattr(text, "layer_types", None) or ()
    if len(kinds) != layers:
        return [min(sliding, chunk / 2)] * layers
    return [sliding if "sliding" in kind else chunk / 2 if "chunked" in kind else inf for kind in kinds]

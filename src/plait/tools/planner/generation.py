"""The memory of sampling. It runs between steps, so its KV cache adds to the weights and not to a step's peak."""

from collections.abc import Iterator

from plait.config.layout import Layout, format_bytes
from plait.engine.generation.scheduler import CACHED_MICRO_BATCHES
from plait.models.roles import find_size
from plait.resolve.memory.stats import ModelStats
from plait.resolve.memory.workload import BatchStats
from plait.tools.planner.forecast import Forecast, Forecaster


def kv_cache_bytes(stats: ModelStats, layout: Layout, rows: BatchStats, group_size: int) -> float:
    """Return the most that a rank's cache holds, as if all blocks had attention and no rows shared a prompt."""
    sizes = vars(stats.model.config.get_text_config(decoder=True))
    heads = find_size(sizes, "num_attention_heads|n_heads?|num_heads") or 1
    kv_heads = find_size(sizes, "num_key_value_heads|num_kv_heads") or heads
    key = find_size(sizes, "qk_head_dim") or find_size(sizes, "head_dim") or stats.width // heads
    per_block = -(-kv_heads // layout.tensor) * (key + (find_size(sizes, "v_head_dim") or key)) * stats.dtype.itemsize
    groups = -(-rows.count // (group_size * layout.data_ranks * layout.context))
    # A pipeline has a batch for each of its ranks, and a prompt that exceeds the budget runs alone.
    budget = layout.pipeline * max(CACHED_MICRO_BATCHES * (layout.micro_batch_tokens or 0), group_size * rows.longest)
    return min(budget, groups * group_size * rows.longest) * per_block * len(stats.blocks) / layout.pipeline


def generation_warnings(best: Forecast, forecaster: Forecaster, group_size: int) -> Iterator[str]:
    if not group_size:
        return
    probed, tensors = forecaster.probed, best.memory.tensors
    cache = kv_cache_bytes(probed.stats, best.layout, probed.rows, group_size)
    total = cache + tensors.parameters + tensors.optimizer + best.memory.process
    size = (
        f"Sampling's KV cache takes up to {format_bytes(cache)} on a rank, "
        f"or {format_bytes(total)} with the weights and the optimizer."
    )
    if forecaster.within_margin(total, best.layout):
        yield size
    else:
        yield f"{size} That may not fit: lower layout.micro_batch_tokens or generate.max_new_tokens."

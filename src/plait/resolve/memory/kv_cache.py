"""The size of generation's KV cache."""

from plait.config.layout import Layout
from plait.kernels.kv_cache import CACHED_MICRO_BATCHES
from plait.models.roles import find_size
from plait.resolve.memory.stats import ModelStats
from plait.resolve.memory.workload import BatchStats


def kv_cache_bytes(stats: ModelStats, layout: Layout, rows: BatchStats, group_size: int) -> float:
    """Return the most that a rank's cache holds, as if no rows shared a prompt."""
    # A pipeline has a batch for each of its ranks, and a prompt that exceeds the budget runs alone.
    budget = layout.pipeline * max(cache_budget(layout), group_size * rows.longest)
    tokens = min(budget, prompts_of_replica(layout, rows, group_size) * group_size * rows.longest)
    return tokens * bytes_per_token(stats, layout) / layout.pipeline


def cache_budget(layout: Layout) -> int:
    return CACHED_MICRO_BATCHES * (layout.micro_batch_tokens or 0)


def prompts_of_replica(layout: Layout, rows: BatchStats, group_size: int) -> int:
    """Return the prompts of a replica."""
    return -(-rows.count // (group_size * layout.data_ranks * layout.context))


def bytes_per_token(stats: ModelStats, layout: Layout) -> int:
    """All blocks are taken to have attention."""
    sizes = vars(stats.model.config.get_text_config(decoder=True))
    heads = find_size(sizes, "num_attention_heads|n_heads?|num_heads") or 1
    kv_heads = find_size(sizes, "num_key_value_heads|num_kv_heads") or heads
    key = find_size(sizes, "qk_head_dim") or find_size(sizes, "head_dim") or stats.width // heads
    per_block = -(-kv_heads // layout.tensor) * (key + (find_size(sizes, "v_head_dim") or key))
    return per_block * len(stats.blocks) * stats.dtype.itemsize

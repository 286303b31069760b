"""The memory and the work of sampling. It runs between steps, so its KV cache is no part of a step's peak."""

from typing import NamedTuple

from plait.config.layout import Layout
from plait.engine.generation.scheduler import CACHED_MICRO_BATCHES, MAX_ROWS
from plait.models.roles import find_size
from plait.resolve.memory.stats import ModelStats
from plait.resolve.memory.workload import BatchStats


class SamplingWork(NamedTuple):
    """What one of a replica's batches does in a step, if all completions have their full length."""

    prompt_tokens: float
    decode_steps: float
    rows: float
    """Those of a decode step."""
    cached_bytes: float
    """The keys and values that a decode step reads on a tensor rank, in all blocks."""

    @classmethod
    def of(cls, stats: ModelStats, layout: Layout, rows: BatchStats, group_size: int) -> "SamplingWork":
        new, prompt = rows.targets * rows.mean, (1 - rows.targets) * rows.mean
        groups = -(-_groups(layout, rows, group_size) // layout.pipeline)
        at_once = max(1, min(groups, MAX_ROWS // group_size, _budget(layout) // (prompt + group_size * new)))
        cached = at_once * (prompt + group_size * new / 2) * _bytes_per_token(stats, layout)
        return cls(groups * prompt, new * groups / at_once, at_once * group_size, cached)


def kv_cache_bytes(stats: ModelStats, layout: Layout, rows: BatchStats, group_size: int) -> float:
    """Return the most that a rank's cache holds, as if no rows shared a prompt."""
    # A pipeline has a batch for each of its ranks, and a prompt that exceeds the budget runs alone.
    budget = layout.pipeline * max(_budget(layout), group_size * rows.longest)
    tokens = min(budget, _groups(layout, rows, group_size) * group_size * rows.longest)
    return tokens * _bytes_per_token(stats, layout) / layout.pipeline


def _budget(layout: Layout) -> int:
    return CACHED_MICRO_BATCHES * (layout.micro_batch_tokens or 0)


def _groups(layout: Layout, rows: BatchStats, group_size: int) -> int:
    """Return the prompts of a replica."""
    return -(-rows.count // (group_size * layout.data_ranks * layout.context))


def _bytes_per_token(stats: ModelStats, layout: Layout) -> int:
    """All blocks are taken to have attention."""
    sizes = vars(stats.model.config.get_text_config(decoder=True))
    heads = find_size(sizes, "num_attention_heads|n_heads?|num_heads") or 1
    kv_heads = find_size(sizes, "num_key_value_heads|num_kv_heads") or heads
    key = find_size(sizes, "qk_head_dim") or find_size(sizes, "head_dim") or stats.width // heads
    per_block = -(-kv_heads // layout.tensor) * (key + (find_size(sizes, "v_head_dim") or key))
    return per_block * len(stats.blocks) * stats.dtype.itemsize

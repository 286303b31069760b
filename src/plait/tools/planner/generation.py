"""The work of sampling."""

from typing import NamedTuple

from plait.config.layout import Layout
from plait.engine.generation.scheduler import MAX_ROWS
from plait.resolve.memory.kv_cache import bytes_per_token, cache_budget, prompts_of_replica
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
        groups = -(-prompts_of_replica(layout, rows, group_size) // layout.pipeline)
        at_once = max(1, min(groups, MAX_ROWS // group_size, cache_budget(layout) // (prompt + group_size * new)))
        cached = at_once * (prompt + group_size * new / 2) * bytes_per_token(stats, layout)
        return cls(groups * prompt, new * groups / at_once, at_once * group_size, cached)

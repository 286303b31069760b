"""The estimate of memory, against a step whose rows share prefixes."""

from dataclasses import replace

import pytest
import torch

import plait
from plait import Layout
from plait.engine.config import EngineConfig
from plait.engine.engine import build_engine
from plait.resolve.memory.peak import estimate_peak_memory
from plait.resolve.memory.workload import BatchStats, Workload, estimate_micro_batches
from tests.support.batches import grouped
from tests.support.live_bytes import LiveBytes
from tests.support.marks import sweep_except
from tests.support.models import tiny

SIZES = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 256}
CASES = {
    "plain": ("llama", {}, Layout()),
    "recompute": ("llama", {"num_key_value_heads": 6}, Layout(recompute=1)),
    "tiles": ("llama", {"num_key_value_heads": 6}, Layout(recompute=1, tile_tokens=32)),
    "window": ("mistral", {"sliding_window": 100}, Layout(recompute=1)),
    "many logits": ("llama", {"vocab_size": 2000}, Layout()),
    "head": ("llama", {}, Layout(recompute=1)),
}


@pytest.mark.parametrize("case", sweep_except(CASES, "recompute"))
def test_the_estimate_bounds_a_micro_batch_that_is_full_of_shared_rows(case, tmp_path):
    """The rows have 2,560 tokens, of which 475 are computed."""
    family, changes, layout = CASES[case]
    tiny(family, **SIZES | changes).save_pretrained(tmp_path)
    batch, heads = grouped([(140, [20] * 16)]), {"value": torch.nn.Linear(48, 1)} if case == "head" else None
    rows = BatchStats(16, 160, 160, targets=1 / 8)

    def loss(out, rows):
        return plait.Loss(out.logprobs.sum() + (out.heads["value"].sum() if heads else 0), out.mask.sum())

    layout = replace(layout, micro_batch_tokens=475)
    config = EngineConfig(model=tmp_path, layout=layout, heads=heads, optimizer=torch.optim.Adam, device="cpu")
    resolved = config.resolve(Workload(rows, repeats_prompts=True, reads_hidden=bool(heads)))
    with LiveBytes() as live:
        engine = build_engine(config, resolved)
        engine.step(grouped(), loss)
        live.peak = 0
        engine.step(batch, loss)
    assert engine._runner.local_batch(batch, False, True).count == 1
    estimate = estimate_peak_memory(resolved.stats, engine.layout, estimate_micro_batches(rows, engine.layout))
    assert live.peak <= sum(estimate.tensors) < 2 * live.peak

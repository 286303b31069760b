"""Each ZeRO stage keeps no more than it should."""

import gc

import pytest
import torch

from plait import Layout
from plait.engine.config import EngineConfig
from plait.engine.engine import build_engine
from plait.models.structure import count_parameters
from tests.support.batches import ragged
from tests.support.live_bytes import LiveBytes
from tests.support.marks import sweep_except
from tests.support.models import tiny
from tests.support.parity import on_ranks


def peak_bytes(model, layout, batch):
    config = EngineConfig(model=model, layout=layout, optimizer=torch.optim.Adam, device="cpu")
    resolved = config.resolve()
    with LiveBytes() as live:
        engine = build_engine(config, resolved)
        gc.collect()
        live.peak = 0
        for _ in range(2):
            engine.step(batch)
    peak = torch.tensor(live.peak)
    torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX)
    return peak.item()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", sweep_except([2, 4], 2))
@pytest.mark.parametrize("zero", sweep_except(range(4), 3))
def test_live_bytes_per_parameter(zero, ranks, tmp_path):
    model = tiny("gpt2", n_embd=96, n_layer=16, n_positions=8)
    model.save_pretrained(tmp_path)
    total, block = count_parameters(model), count_parameters(model.transformer.h[0])
    root = total - 16 * block
    layout = Layout(data=ranks, zero=zero, micro_batch_tokens=2)
    peak = on_ranks(ranks, peak_bytes, tmp_path, layout, ragged((2,) * 2 * ranks))
    per_parameter = [20, 8 + 12 / ranks, 4 + 16 / ranks, 16 / ranks][zero]
    # The root and two blocks may be gathered, each with its gradient.
    assert 16 / ranks * total < peak <= per_parameter * total + 8 * (root + 2 * block)


def test_recompute_keeps_fewer_activations(tmp_path):
    tiny("llama", num_hidden_layers=8).save_pretrained(tmp_path)
    batch = ragged((60,) * 8)
    none, half, whole = (peak_bytes(tmp_path, Layout(recompute=share), batch) for share in (0, 0.5, 1))
    assert whole < 0.4 * none < half < 0.75 * none

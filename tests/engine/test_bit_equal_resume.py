"""An engine that resumes on the same layout takes the same steps to the last bit, dropout included."""

import pytest
import torch
from torch.optim import lr_scheduler

import plait
from examples.fused_tensor_parallel import edit as fused_plan
from plait import Layout
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.parity import adamw, assert_bit_equal, on_ranks
from tests.support.runs import DROPOUT

BATCHES = [ragged(seed=seed) for seed in range(6)]


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        pytest.param("gpt2", Layout(), {"precision": "fp16"}, marks=pytest.mark.slow),
        pytest.param("gpt2", Layout(data=3, zero=3, recompute=1), {"precision": "bf16"}, marks=pytest.mark.slow),
        ("gpt2", Layout(data=2, tensor=2, pipeline=2, zero=2, sequence_parallel=True), {}),
        pytest.param(
            "gpt2", Layout(tensor=4, tensor_mode="2d"), {"freeze": "transformer.h.0"}, marks=pytest.mark.sweep
        ),
        pytest.param("gpt_neo", Layout(data=2, tensor=2), {"plan": fused_plan}, marks=pytest.mark.sweep),
        pytest.param("gpt2", Layout(context=2, zero=3, recompute=0.5), {}, marks=pytest.mark.slow),
        pytest.param("gpt_neo", Layout(context=3, tensor=2), {"precision": "fp16"}, marks=pytest.mark.sweep),
        pytest.param("mixtral", Layout(tensor=3), {}, marks=pytest.mark.sweep),
    ],
)
def test_on_the_same_layout_a_resumed_engine_is_bit_equal(family, layout, options, tmp_path):
    model = tiny(family, **DROPOUT if family == "gpt2" else {"attention_dropout": 0.1})
    heads = {"value": torch.nn.Linear(24, 1), "idle": torch.nn.Linear(24, 1)}

    def loss(out, rows):
        return plait.Loss((out.heads["value"][..., 0] * out.mask).square().sum() - out.logprobs.sum(), out.mask.sum())

    def run():
        def schedule(optimizer):
            return lr_scheduler.CosineAnnealingLR(optimizer, 7)

        unbroken, resumed = (
            plait.Engine(
                model,
                layout=layout,
                optimizer=adamw,
                heads=heads,
                scheduler=schedule,
                seed=seed,
                device="cpu",
                **options,
            )
            for seed in (0, 1)
        )
        unbroken._optimizer.loss_scale.value *= 16 if unbroken.precision == "fp16" else 1  # so that it has to fall
        for batch in BATCHES[:3]:
            unbroken.step(batch, loss)
        saving = unbroken.save(tmp_path, wait=False)
        expected = [unbroken.step(batch, loss) for batch in BATCHES[3:6]], unbroken.full_state_dict()
        saving.wait()
        for engine in (resumed, unbroken):  # the second goes back in time
            engine.load(tmp_path)
            assert [engine.step(batch, loss) for batch in BATCHES[3:6]] == expected[0]
            assert_bit_equal(engine.full_state_dict(), expected[1])
        return expected[0][-1].skipped

    assert not on_ranks(layout.ranks, run)

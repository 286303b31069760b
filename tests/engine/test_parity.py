"""Every family of models gives the loss and gradients of the unmodified model in one process, with any loss."""

import copy

import pytest
import torch

import plait
from plait import Layout
from plait.kernels import lm_head
from plait.kernels.fp64 import force_fp64
from tests.support.batches import ragged, rows_of
from tests.support.marks import layout_id, slow_except, sweep_except
from tests.support.models import FAMILIES, MAIN_FAMILIES, tiny
from tests.support.parity import (
    adamw,
    assert_parity,
    assert_same,
    assert_same_weights,
    measure_engine,
    measure_reference,
    named_parameters,
    on_ranks,
    reference_backward,
    reference_output,
)

LAYOUTS = {
    1: [Layout(data=1), Layout(data=1, recompute=1, micro_batch_tokens=24)],
    2: [Layout(data=2, zero=0, micro_batch_tokens=24), Layout(data=2, zero=3, recompute=0.5)],
    3: [Layout(data=3, zero=1, micro_batch_tokens=16), Layout(data=3, zero=3, micro_batch_tokens=16)],
    4: [
        Layout(data=4, zero=2, micro_batch_tokens=12),
        Layout(data=4, replicas=2, zero=3, recompute=1, micro_batch_tokens=12),
    ],
}


@pytest.mark.parametrize("family", slow_except(FAMILIES, "gpt_neo", "gpt_neox", "llama", "qwen3", "phi3"))
def test_family_under_data_tensor_and_pipeline_parallel(family):
    axes = {"data": 2, "zero": 3, "tensor": 2, "sequence_parallel": True, "pipeline": 2}
    layout = Layout(**axes, pipeline_schedule="zero-bubble", recompute=0.5, micro_batch_tokens=32)
    assert_parity(tiny(family, torch.float64), [layout], ragged())


@pytest.mark.parametrize("ranks", sweep_except(LAYOUTS, 3))
@pytest.mark.parametrize("family", sweep_except(FAMILIES, *MAIN_FAMILIES))
def test_family_in_fp32_under_data_parallel(family, ranks):
    assert_parity(tiny(family), LAYOUTS[ranks], ragged())


class OnePercentSteeper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden):
        output = self.inner(hidden)
        if output.requires_grad:
            output.register_hook(lambda gradient: 1.01 * gradient)
        return output


def test_the_helper_catches_a_gradient_that_is_one_percent_off():
    def plant(plan):
        plan["transformer.h.1.mlp"].replace(OnePercentSteeper)

    with pytest.raises(AssertionError, match=r"transformer\.h\.1\.mlp\.c_fc\.weight") as caught:
        assert_parity(tiny(), [Layout(data=2, zero=3)], ragged(), plan=plant)
    assert "'loss'" not in str(caught.value)


@pytest.mark.parametrize("ranks", sweep_except(LAYOUTS, 1, 3))
def test_pairwise_loss_with_a_frozen_second_engine(ranks):
    policy, reference = tiny("llama", torch.float64), tiny("llama", torch.float64, seed=1)
    batch = ragged((23, 4, 31, 9, 9, 17)) | {"group": torch.tensor([0, 1, 2, 0, 1, 2])}

    def pairwise(out, rows):
        rewards = (out.logprobs - rows["reference"]).sum(-1)
        pairs = torch.stack([rewards[rows["group"] == group] for group in rows["group"].unique()])
        return plait.Loss(-torch.nn.functional.logsigmoid(0.1 * (pairs[:, 0] - pairs[:, 1])).sum(), len(pairs))

    def measure(layout):
        frozen = plait.Engine(reference, layout=layout, precision="fp64", device="cpu")
        scored = batch | {"reference": frozen.score(batch, lambda out, rows: out.logprobs)}
        return measure_engine(policy, layout, scored, pairwise, precision="fp64", device="cpu")

    with torch.no_grad(), force_fp64(torch.float64):
        scored = batch | {"reference": reference_output(copy.deepcopy(reference), batch).logprobs}
    for measured in on_ranks(ranks, lambda: [measure(layout) for layout in LAYOUTS[ranks]]):
        assert_same(measured, measure_reference(policy, scored, pairwise), 1e-10)


@pytest.mark.parametrize("family", ["gemma2", "gptj"])
@pytest.mark.parametrize("part", ["logits", "hidden", "entropy"])
def test_loss_on_one_part_of_the_output(family, part):
    def loss(out, rows):
        values = getattr(out, part).reshape(*out.mask.shape, -1)
        return plait.Loss((values.sin().sum(-1) * rows["attention_mask"]).sum(), len(values))

    assert_parity(tiny(family, torch.float64), LAYOUTS[1], ragged(), loss)


@pytest.mark.parametrize("family", ["gemma2", "gptj"])
@pytest.mark.parametrize("own_loss", [False, True])
def test_head_in_several_chunks(family, own_loss, monkeypatch, no_probe_cache):
    def loss(out, rows):
        return plait.Loss(out.entropy.sum() - out.logprobs.sum(), out.mask.sum())

    monkeypatch.setitem(lm_head._CHUNK_LOGITS, "cpu", 1)
    assert_parity(tiny(family, torch.float64), [Layout()], ragged((60, 50, 61, 55, 47)), loss if own_loss else None)


@pytest.mark.parametrize(
    "layout", [Layout(), *(Layout(data=2, zero=zero, micro_batch_tokens=24) for zero in range(4))], ids=layout_id
)
def test_scheduled_steps_with_evaluations_between_them_end_at_the_reference_weights(layout):
    model = tiny("gpt2", torch.float64)
    batches = [ragged(seed=1), rows_of(ragged(seed=2), [0, 3]), ragged(seed=3)]

    def halving(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def train():
        engine = plait.Engine(
            model, layout=layout, optimizer=adamw, scheduler=halving, clip=0.1, precision="fp64", device="cpu"
        )
        results = []
        for batch in batches:
            engine.evaluate(batches[0])  # must leave nothing gathered that the update would make stale
            results.append(engine.step(batch))
        return results, engine.full_state_dict()

    results, weights = on_ranks(layout.ranks, train)
    optimizer = adamw(list(named_parameters(model).items()))
    scheduler = halving(optimizer)
    for batch, result in zip(batches, results, strict=True):
        optimizer.zero_grad()
        assert result.loss == pytest.approx(reference_backward(model, batch), rel=1e-10)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()
        assert norm > 1
        assert result.grad_norm == pytest.approx(norm, rel=1e-10)
        assert (result.lr, result.tokens) == (scheduler.get_last_lr()[0], batch["attention_mask"].sum())
        optimizer.step()
        scheduler.step()
    assert_same_weights(weights, model)
    assert torch.equal(weights["lm_head.weight"], weights["transformer.wte.weight"])

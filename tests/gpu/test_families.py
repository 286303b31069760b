"""Every family of models on CUDA, in the precisions that have no fast paths."""

import pytest
import torch

import plait
from plait import Layout
from tests.support.batches import ragged
from tests.support.generation import BEAMS, GREEDY, new_tokens, prompts, reference_tokens
from tests.support.gpu import on_gpus
from tests.support.marks import sweep_except
from tests.support.models import FAMILIES, MAIN_FAMILIES, tiny
from tests.support.parity import assert_parity

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize("family", FAMILIES)
def test_parity_in_fp32(family):
    assert_parity_at(family, torch.float32, stages=(0, 3))


@pytest.mark.parametrize("family", sweep_except(FAMILIES, *MAIN_FAMILIES))
def test_parity_in_fp64(family):
    assert_parity_at(family, torch.float64, stages=(1, 2))


def assert_parity_at(family, dtype, stages):
    layouts = [Layout(data=2, zero=zero, recompute=zero / 3, micro_batch_tokens=32) for zero in stages]
    assert_parity(tiny(family, dtype), layouts, ragged(), device="cuda")


@pytest.mark.parametrize("family", sweep_except(FAMILIES, *MAIN_FAMILIES, "llama"))
def test_parity_under_tensor_parallel(family):
    layouts = [Layout(tensor=2), Layout(tensor=2, sequence_parallel=True, recompute=1)]
    assert_parity(tiny(family), layouts, ragged(), device="cuda")


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_gives_the_reference_tokens(family):
    model = tiny(family)

    def generate():
        engine = plait.Engine(model, layout=Layout(zero=3), precision="fp32")
        return [new_tokens(engine, prompts(), **search) for search in (GREEDY, BEAMS)]

    assert on_gpus(generate) == [reference_tokens(model, prompts(), **search) for search in (GREEDY, BEAMS)]

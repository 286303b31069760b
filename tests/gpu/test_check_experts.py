"""`plait check --on-device` on a mixture: grouped products and expert parallel, and faults planted in each."""

import re

import pytest
import torch

import plait
from plait import Layout
from tests.gpu.test_check import GPUS, saved
from tests.tools.test_check_experts import token_dropped_in_dispatch

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("logging_as_it_was")]

HAS_TORCH_KERNEL = bool(GPUS) and torch.cuda.get_device_capability()[0] in (9, 10)


def check(folder, layout, **options):
    sizes = {"num_local_experts": 9, "intermediate_size": 64, "num_hidden_layers": 2}
    recipe = {"model.name": saved(folder, "mixtral", **sizes), "data.max_length": 64}
    return plait.check(recipe, layout=layout, on_device=True, **options)


def test_no_false_alarm_with_uneven_experts(tmp_path):
    verdict = check(tmp_path, Layout(data=2, expert=2))
    assert verdict, verdict
    assert verdict.fast_paths["grouped_experts"] == {"on": True, "reason": None}
    assert verdict.fast_paths["torch_grouped_mm" if HAS_TORCH_KERNEL else "triton_grouped_mm"]["on"]
    assert "3 experts on 2 ranks stand for 9 on 2." in str(verdict)


def kernel_that_is_off(plan):
    """Only beyond the sizes of its self-test."""
    stock = torch.nn.functional.grouped_mm
    torch.nn.functional.grouped_mm = lambda x, w, **named: stock(x, w, **named) * (0.8 if len(x) > 600 else 1)


@pytest.mark.parametrize(
    ("fault", "layout", "words"),
    [
        pytest.param(
            kernel_that_is_off,
            Layout(data=1),
            "Without torch_grouped_mm all agrees",
            marks=pytest.mark.skipif(not HAS_TORCH_KERNEL, reason="torch has no grouped kernel for this GPU"),
        ),
        pytest.param(
            token_dropped_in_dispatch,
            Layout(data=2, expert=2),
            "the all-to-all of the expert ranks goes wrong",
            marks=pytest.mark.sweep,
        ),
    ],
    ids=["kernel", "all-to-all"],
)
def test_a_planted_fault_is_found_and_named(fault, layout, words, tmp_path):
    verdict = check(tmp_path, layout, plan=fault)
    assert re.search(words, verdict.first_difference or ""), verdict

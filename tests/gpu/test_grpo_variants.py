"""GRPO's variants on CUDA, with rows that an update leaves out."""

from math import isfinite

import pytest

import plait
from tests.support.gpu import on_gpus
from tests.support.runs import metrics_of
from tests.training.test_grpo_variants import VARIANTS, with_equal_groups

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize(
    ("name", "precision"), [("dr_grpo", "bf16"), pytest.param("gspo", "fp16", marks=pytest.mark.sweep)]
)
def test_a_variant_trains_and_evaluates(name, precision, gpt2_folder, tmp_path):
    settings = with_equal_groups(gpt2_folder, tmp_path, **VARIANTS[name], num_iterations=2)
    settings |= {"train.device": "cuda", "train.precision": precision, "output.dtype": None, "train.steps": 1}
    settings |= {"data.eval": settings["data.train"], "data.shuffle": False}
    (line,) = metrics_of(on_gpus(lambda: plait.train(settings)))
    assert line["no_signal_share"] == 0.5 and line["grad_norm"] > 0 and isfinite(line["loss"])
    assert line["entropy"] == pytest.approx(line["eval_entropy"], rel=0.2)

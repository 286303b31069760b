"""A run of a mixture logs and draws its imbalance, and balances its routers if the recipe says so."""

import pytest
from safetensors.torch import load_file

import plait
from tests.support.mixtures import MIXTURES
from tests.support.models import save_with_tokenizer
from tests.support.runs import metrics_of, small_run


@pytest.mark.with_report
@pytest.mark.usefixtures("logging_as_it_was")
def test_the_imbalance_is_logged_and_drawn_and_the_bias_is_exported(tmp_path):
    save_with_tokenizer(tmp_path / "model", "glm4_moe", **MIXTURES["glm4_moe"])
    plait.train(small_run(tmp_path / "model", tmp_path) | {"model.moe_router_bias_update_rate": 0.25})
    run = tmp_path / "run"
    assert [1 < line["expert_imbalance"] <= 3 for line in metrics_of(run)] == [True] * 3
    assert "Expert imbalance" in (run / "report.html").read_text()
    bias = load_file(run / "model/model.safetensors")["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert bias.any() and set(bias.abs().tolist()) <= {0, 0.25, 0.5, 0.75}

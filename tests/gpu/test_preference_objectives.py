"""KTO, ORPO, SimPO and a column of weights on CUDA."""

import pytest
import torch

import plait
from tests.support.gpu import on_gpus
from tests.support.marks import sweep_only
from tests.support.objectives import run_of, weights_of, write_rows
from tests.support.preferences import settings_of
from tests.support.runs import PAIRS

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

OWN = """
import plait

class Weighted(plait.Objective):
    def loss(self, out, rows):
        weights = self.numbers(rows, "weight")[:, None] * out.mask
        return plait.Loss(-(weights * out.logprobs).sum(), weights.sum())
"""


def weighted(model, folder):
    settings = run_of("sft", model, folder) | {"train.objective": f"{folder}/own.py:Weighted"}
    (folder / "own.py").write_text(OWN)
    write_rows(folder / "rows.jsonl", [row | {"weight": number} for number, row in enumerate(PAIRS)])
    return settings


@pytest.mark.parametrize("name", ["kto", "weighted", *sweep_only(["orpo", "simpo"])])
def test_a_gpu_gives_the_weights_of_the_cpu(name, gpt2_folder, tmp_path):
    on_cpu, on_gpu = (
        (
            weighted(gpt2_folder, tmp_path / device)
            if name == "weighted"
            else settings_of(name, gpt2_folder, tmp_path / device)
        )
        | {"train.device": device, "train.steps": 2}
        for device in ("cpu", "cuda")
    )
    expected = weights_of(plait.train(on_cpu))
    torch.testing.assert_close(weights_of(on_gpus(lambda: plait.train(on_gpu))), expected, rtol=0, atol=1e-9)

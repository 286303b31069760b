"""`plait plan --try` on GPUs."""

import json

import pytest
import torch

from plait.resolve.probe.cache import probe_cache_dir
from tests import emulator
from tests.support.runs import as_arguments, command, small_run

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

PLANTED = """
import torch
import plait

class Planted(plait.Objective):
    def loss(self, out, rows):
        assert out.mask.is_cuda
        if self.engine.rank == 1 and self.engine.layout.zero == 3:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return plait.Loss(sum=-(out.logprobs * out.mask).sum(), count=out.mask.sum())
"""


def test_one_gpu_that_runs_out_of_memory_ends_only_its_layout(gpt2_folder, tmp_path, monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    (probes := probe_cache_dir()).mkdir(exist_ok=True)
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path))
    probe_cache_dir().symlink_to(probes)
    if emulator.is_on():  # products of a GPU's size would take minutes
        monkeypatch.setattr("plait.tools.planner.machine._rates", lambda device, dtype: (1e14, 1e12))
    monkeypatch.setattr(
        "plait.tools.planner.api.pick_distinct",
        lambda forecasts, _: [next(each.layout for each in forecasts if each.layout.zero == zero) for zero in (3, 0)],
    )
    (tmp_path / "planted.py").write_text(PLANTED)
    settings = {"train.device": "cuda", "train.precision": "fp32", "train.objective": f"{tmp_path}/planted.py:Planted"}
    words = ["plan", *as_arguments(small_run(gpt2_folder, tmp_path) | settings), "layout.data=2", "--json"]
    result = command(*words, "--try", 2)
    assert result.exit_code == 0, result.stderr
    first, second, *_ = json.loads(result.stdout)["layouts"]
    assert (first["outcome"], second["outcome"], second["layout"]["zero"]) == ("ok", "out of memory", 3)
    assert "no measurement backs" not in result.stderr
    if emulator.is_on():  # it calls itself an H100
        assert json.loads(command(*words, "--hardware", "h100").stdout)["corrected_by"] == 1
        assert "whose GPU is" in command(*words, "--hardware", "l4", "--try", 1).stderr

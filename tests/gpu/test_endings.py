"""A rank that runs out of memory alone leaves the others in a collective, and the run still saves."""

import pytest
import torch

import plait
from tests.support.marks import sweep_except
from tests.support.planted import plant, planted
from tests.support.runs import small_run, status_of, steps_done

pytestmark = pytest.mark.gpu

SHARDED = {"layout.data": 2, "layout.zero": 3}


@pytest.mark.parametrize(
    "layout", sweep_except([SHARDED, {"layout.tensor": 2}, {"layout.pipeline": 2}], SHARDED), ids=str
)
def test_the_last_finished_step_is_saved_and_the_run_goes_on(gpt2_folder, tmp_path, layout):
    settings = (
        small_run(gpt2_folder, tmp_path) | planted(tmp_path) | {"train.device": "cuda", "layout.data": 1} | layout
    )
    plant(tmp_path, "backward", 3, "raise torch.OutOfMemoryError('out of memory')", ranks=[1])
    with pytest.raises(torch.OutOfMemoryError):
        plait.train(settings)
    assert [status_of(tmp_path / "run")[key] for key in ("saved_step", "requeue")] == [2, False]
    plant(tmp_path)
    assert steps_done(plait.train(settings)) == 3

"""A rank that runs out of memory alone leaves the others in a collective, and the run still saves."""

import pytest
import torch

import plait
from plait.distributed import mesh, shutdown
from tests.support.gpu import on_gpus
from tests.support.marks import sweep_except
from tests.support.models import tiny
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


@pytest.mark.emulated
def test_an_engines_groups_can_be_aborted_before_its_first_step():
    def are_connected():
        from tests.emulator.nccl import connected_groups

        mesh.reset_groups()
        plait.Engine(tiny(), layout=plait.Layout(data=2))
        groups = [group for group in shutdown.abortable_groups.members if group.size() > 1]
        return [group.group_name in connected_groups for group in groups]

    assert set(on_gpus(are_connected)) == {True}

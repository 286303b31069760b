"""A hang on GPUs leaves the flight recorder's dumps where the report says."""

import hashlib
import shlex
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.flight_recorder.components.loader import read_dump

import plait
from plait import compat
from plait.distributed.comm import DistGroup
from plait.parallel.expert import AllToAllDispatcher
from tests import emulator

pytestmark = pytest.mark.gpu


def report_of_a_hang():
    timeout = 1 if emulator.is_on() else 20  # NCCL takes seconds to connect

    def leave_rank_0_waiting():
        if emulator.is_on():  # its collectives run over gloo, whose recorder writes the same format
            compat.dump_nccl_trace = torch._C._distributed_c10d._dump_fr_trace
        dist.all_reduce(total := torch.ones(3, device="cuda"))
        total.tolist()
        if dist.get_rank() == 1:
            time.sleep(timeout + 20)
        elif emulator.is_on():  # it blocks in the call, where NCCL would return and leave the stream busy
            type(torch.cuda.default_stream()).query = lambda stream: False
        dist.all_reduce(total := torch.ones(7, device="cuda"))
        total.tolist()

    with pytest.raises(plait.PlaitError, match="Rank 1 is late") as caught:
        plait.launch(leave_rank_0_waiting, 2, device="cuda", hang_timeout=timeout)
    return str(caught.value)


def test_each_rank_dumps_its_collectives_where_the_report_says(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    program, folder, option, prefix = shlex.split(report_of_a_hang().split("To compare them, run: ")[1])
    assert (program, option, Path(folder).is_relative_to(tmp_path)) == ("torchfrtrace", "--prefix", True)
    dumps = [read_dump(prefix, file) for file in sorted(Path(folder).iterdir())]
    last = [(dump["rank"], dump["entries"][-1]["input_sizes"]) for dump in dumps]
    assert last == [(0, [[7]]), (1, [[3]])]


def test_a_dump_that_cannot_be_written_leaves_the_report_as_it_is(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", str(tmp_path / "file" / "rank_"))
    assert "torchfrtrace" not in report_of_a_hang()


@pytest.mark.slow
def test_a_rank_that_spins_for_expert_parallels_counts_is_known_to_wait():
    timeout = 1 if emulator.is_on() else 20

    def leave_rank_0_waiting():
        group = DistGroup(dist.group.WORLD)
        group.all_reduce(torch.ones(1, device="cuda")).tolist()
        if dist.get_rank() == 1:
            time.sleep(timeout + 20)
        elif emulator.is_on():  # NCCL would return and leave the stream busy, and the copy would spin outside Python
            type(torch.cuda.default_stream()).query = lambda stream: False
            spin = partial(hashlib.pbkdf2_hmac, "sha256", b"", b"", 10**8)
            group.all_gather = lambda sizes: SimpleNamespace(cpu=spin)
        dispatcher = AllToAllDispatcher(torch.nn.Module(), group, [range(1), range(1, 2)])
        dispatcher(
            torch.ones(2, 8, device="cuda"), *(torch.ones(2, 1, dtype=own, device="cuda") for own in (torch.long, None))
        )

    with pytest.raises(plait.PlaitError, match=r"(?s)Rank 1 is late.*Rank 0, waiting in _download"):
        plait.launch(leave_rank_0_waiting, 2, device="cuda", hang_timeout=timeout)

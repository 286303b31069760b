"""Printing a check's verdict, once for all of a job's ranks."""

from contextlib import suppress

from plait.errors import PlaitError, RankLost, printable
from plait.tools.check.verdict import Verdict, as_json_line


def print_verdict(verdict: Verdict, as_json: bool) -> None:
    """A launcher ends all ranks as soon as one fails, so none leaves before the report is out."""
    import torch.distributed as dist

    from plait.distributed import job
    from plait.distributed.collectives import all_gather_call

    report = as_json_line(verdict) if as_json else "\n".join(map(printable, str(verdict).splitlines()))
    if not job.running_ranks():
        print(report)
    elif verdict.errors:
        if dist.get_rank() == 0:
            print(report, flush=True)
        with suppress(RankLost):
            all_gather_call("check", lambda: None)
    else:  # only a rank that has crashed knows why, and rank 0 may still wait for it
        if job.should_show_error():
            print(report, flush=True)
        job.fail(PlaitError(verdict.first_difference), 1)

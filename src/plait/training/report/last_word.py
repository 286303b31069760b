"""The report that a run leaves in its folder as it ends."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from plait.errors import first_line
from plait.training.run_folder import RunFolder
from plait.training.stopping import StopRequest

log = logging.getLogger("plait")


@contextmanager
def _final_report(folder: RunFolder, stop: StopRequest) -> Iterator[None]:
    """Around the ranks, so that a run whose ranks were killed gets one too. A second Ctrl-C doesn't wait for it."""
    try:
        yield
    except Exception:
        _write_final_report(folder, stop)
        raise
    _write_final_report(folder, stop)


def _write_final_report(folder: RunFolder, stop: StopRequest) -> None:
    if not stop.has_trained:
        return
    import torch.distributed as dist  # training has loaded it

    if dist.is_initialized() and dist.get_rank():
        return
    try:
        from plait.training.report.page import write_report

        write_report([folder.path], None)
    except Exception as error:
        log.warning("The run has no new report: %s. Try `plait report %s`.", first_line(error), folder.as_word)

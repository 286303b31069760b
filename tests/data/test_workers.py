"""Worker processes leave it to their parent when they end."""

import signal
from contextlib import closing

from plait.data.workers import Pool


def test_a_worker_outlives_the_signals_that_a_whole_job_gets():
    with closing(Pool(signal.raise_signal, 1)) as pool:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            assert pool.submit(number).result() is None

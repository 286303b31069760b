"""Several NCCL ranks on one GPU, for machines that have fewer than the tests' jobs need.

NCCL refuses two ranks with the same host and GPU. So each rank claims a host of its own, and they talk through sockets.
"""

import os
import sys

from tests.support import startup

MOST_RANKS = 4
_JOB = "plait.distributed.job"
_THROUGH_SOCKETS = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo"}


def start():
    startup.on_import(_JOB, after=lambda: _let_ranks_share(sys.modules[_JOB]))


def _let_ranks_share(job):
    import torch

    pick_device, connect = job.pick_device, job.connect

    def connect_as_own_host(store, rank, size, device, *rest):
        if device == "cuda" and size > torch.cuda.device_count():
            os.environ.update(_THROUGH_SOCKETS, NCCL_HOSTID=f"rank-{rank}")
        connect(store, rank, size, device, *rest)

    job.pick_device = lambda wanted, ranks: pick_device(wanted, 1 if ranks <= MOST_RANKS else ranks)
    job.connect = connect_as_own_host

"""A part of torchrun's store that no earlier start of the same job has written to.

torchrun keeps one store through restarts, and doesn't count those for a machine that comes or goes. Ranks would
find the addresses of their dead predecessors there.
"""

import time
from datetime import timedelta
from uuid import uuid4

import torch.distributed as dist


def restart_store(store: dist.Store, rank: int, size: int, deadline: timedelta) -> dist.Store:
    """Rank 0 names the round. It answers each rank under a word of that rank's own, so no answer can be stale."""
    word = uuid4().hex
    if rank:
        store.set(f"plait/asks/{rank}", word)
        own = dist.PrefixStore(store.get(f"plait/answers/{word}").decode(), store)
        own.add("arrived", 1)
        return own
    own, until = dist.PrefixStore(f"plait/{word}", store), time.monotonic() + deadline.total_seconds()
    while own.add("arrived", 0) < size - 1:
        if time.monotonic() > until:
            raise dist.DistStoreError("Not all of the job's ranks have started.")
        for asked in store.multi_get([f"plait/asks/{other}" for other in range(1, size)]):
            store.set(f"plait/answers/{asked.decode()}", f"plait/{word}")
        time.sleep(0.02)
    return own

"""Freeing the ranks that wait in a model's collectives for one that has failed.

Only the axes' groups are aborted. The default one stays, for the ranks to agree and to save over.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

_UNUSED_TAG = 2**30
_MOST_INTERFACES = 16


@dataclass
class AbortableGroups:
    """Those made since the last failure. Every rank has the same `number`."""

    number: int = 0
    members: list[dist.ProcessGroup] = field(default_factory=list)
    are_aborted: bool = False

    def ask_to_abort(self, store: dist.Store) -> None:
        store.set(f"abort/{self.number}", "")

    def abort_if_asked(self, store: dist.Store) -> None:
        """For a thread beside the one that waits."""
        if self.are_aborted or not store.check([f"abort/{self.number}"]):
            return
        self.are_aborted = True
        for group in (group for group in self.members if group.size() > 1):
            _close_connections(group)
            with suppress(RuntimeError):
                group.abort()


abortable_groups = AbortableGroups()


def reset_abortable_groups() -> None:
    global abortable_groups
    abortable_groups = AbortableGroups(abortable_groups.number + 1)


def _close_connections(group: dist.ProcessGroup) -> None:
    """gloo has no abort, but a receive that times out closes all connections of the interface that its tag picks."""
    for tag in range(_UNUSED_TAG, _UNUSED_TAG + _MOST_INTERFACES):
        for other in (rank for rank in range(group.size()) if rank != group.rank()):
            with suppress(RuntimeError):  # it raises at once if that rank has closed its end
                group.recv([torch.empty(1, device="cpu")], other, tag).wait(timedelta(milliseconds=1))

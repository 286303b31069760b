"""The order in which a step starts collectives, runs wgrads, and waits."""

import re
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from plait import compat
from plait.distributed import comm
from plait.parallel.linear import LinearImpl


@contextmanager
def recording_order():
    """Yields a list that gets "(" for an asynchronous collective, "w" for a wgrad, and ")" for a wait."""
    events = []

    def spy(owner, name, event, when=lambda kwargs: True):
        stock = getattr(owner, name)

        def call(*args, **kwargs):
            if when(kwargs) and not torch.compiler.is_compiling():
                events.append(event)
            return stock(*args, **kwargs)

        return mock.patch.object(owner, name, call)

    with ExitStack() as stack:
        for place in [(dist, "all_reduce"), (dist, "all_to_all_single"), (compat, "reduce_scatter_single")]:
            stack.enter_context(spy(*place, "(", lambda kwargs: kwargs.get("async_op")))
        stack.enter_context(spy(LinearImpl, "wgrad", "w"))
        stack.enter_context(spy(comm, "_wait", ")"))
        yield events


def wgrads_in_flight(events):
    """How many wgrads lie between each start and its wait."""
    order = "".join(events)
    assert re.fullmatch(r"(w|\(w*\))*", order), order
    return [len(inside) for inside in re.findall(r"\((w*)\)", order)]

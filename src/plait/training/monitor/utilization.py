"""Model FLOPs utilization: the FLOPs that a step's rows need, over what the job's devices could do in its time."""

from collections.abc import Sequence

from plait.cpu import threads
from plait.distributed import job
from plait.distributed.sync import run_on_rank0
from plait.engine.engine import Engine, count_flops
from plait.resolve.auto_layout import PRECISIONS
from plait.resolve.peak_flops import peak_flops


class Utilization:
    """Counts the passes of all of a run's models. Every rank makes one, and takes the others' devices for rank 0's."""

    def __init__(self, policy: Engine, others: Sequence[Engine]) -> None:
        """`others` may still grow."""
        self._policy, self._others, self._before = policy, others, 0
        self._peak = run_on_rank0("train", self._peak_of_all_ranks)

    def begin_step(self) -> None:
        self._before = self._flops()

    def of_step(self, seconds: float) -> float:
        return (self._flops() - self._before) / seconds / self._peak

    def _flops(self) -> int:
        return sum(map(count_flops, [self._policy, *self._others]))

    def _peak_of_all_ranks(self) -> float:
        policy = self._policy
        share = threads.share_with_own_core(job.local_ranks()) if policy.device.type == "cpu" else 1
        return policy.layout.ranks * share * peak_flops(policy.device, PRECISIONS[policy.precision])

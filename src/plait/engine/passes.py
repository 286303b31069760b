"""Taking one batch through the model: the same micro-batches and collectives for step, evaluate and score."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from plait.data.feed import LocalBatch
from plait.data.fields import BaseBatch
from plait.distributed.collectives import all_gather_call, run_and_all_gather
from plait.distributed.memory import naming_remedies
from plait.distributed.mesh import Mesh
from plait.engine.build import ParallelModel
from plait.engine.lockstep import OtherRankFailed, TPConsistencyCheck
from plait.engine.output import Output, announce_reads
from plait.engine.relay import ScheduleRunner
from plait.errors import PlaitError, Refusal
from plait.kernels.row_numbers import sync_free_masks
from plait.kernels.sdpa import disable_cudnn_sdpa
from plait.phases import phase

T = TypeVar("T")
U = TypeVar("U")

Reader = Callable[[Output, list[int]], torch.Tensor | None]
"""Gets a micro-batch's output and the indices of its rows; returns what backward starts from, if anything."""

_is_reading = ContextVar("is_reading", default=False)


@dataclass(frozen=True)
class SplitBatch:
    """This rank's part of a batch, and the totals that the ranks agreed on."""

    call: str
    share: LocalBatch
    count: int
    """Of micro-batches. Every rank runs as many, the last as filler if need be."""
    sample: Any
    tokens: int
    targets: int


class StepRunner:
    def __init__(self, built: ParallelModel, mesh: Mesh, seed: int) -> None:
        self._model, self._mesh, self._seed = built, mesh, seed
        self._calls: Counter[str] = Counter()
        self._is_out_of_step = False
        self.has_masters = True
        """Whether the modules hold the master shards between calls. After a failed pass they have to be put back."""

    def random_state(self) -> dict[str, Any]:
        """Every mask follows from the seed and from the number of its call."""
        return {"seed": self._seed, "calls": dict(self._calls)}

    def restore_random_state(self, state: Mapping[str, Any]) -> None:
        self._seed, self._calls = state["seed"], Counter(state["calls"])

    def next_key(self, call: str) -> tuple[int, str, int]:
        self._calls[call] += 1
        return self._seed, call, self._calls[call]

    def agree(self, call: str, local: bool, propose: Callable[[], tuple[T, BaseBatch, U]]) -> tuple[T, list[U]]:
        """Begin a call. `propose` gives what this rank keeps, its batch, and what its data rank tells the others."""
        mesh = self._mesh
        refuse_if_nested(call)
        if self._is_out_of_step:
            raise PlaitError(
                "An earlier call ended in the middle of its collectives, so the ranks may be out of step. "
                "The weights are whole: save or export them, and build a new engine."
            )

        def with_fingerprint() -> tuple[T, tuple[bytes | None, U]]:
            kept, batch, told = propose()
            return kept, (None if mesh.size == (mesh.data_size if local else 1) else batch.fingerprint(), told)

        own, proposals = run_and_all_gather(f"{call}(local=True)" if local else call, with_fingerprint)
        firsts: dict[int, int] = {}
        for rank, (fingerprint, _) in enumerate(proposals):
            first = firsts.setdefault(mesh.data_rank_of(rank) if local else 0, rank)
            if fingerprint != proposals[first][0]:
                remedy = (
                    "They hold one model between them, so pick a rank's rows by engine.data_rank."
                    if local
                    else "Pass the whole batch on every rank, or pass local=True if each rank has rows of its own."
                )
                raise Refusal(f"Ranks {first} and {rank} passed different batches to `{call}`. {remedy}")
        return own, [told for _, told in mesh.from_loss_ranks(proposals)]

    @phase("data")
    def share_out(self, call: str, given: Mapping[str, Any], local: bool, has_function: bool) -> SplitBatch:
        def propose() -> tuple[LocalBatch, BaseBatch, tuple[int, int, int, Any]]:
            ranks, rank = (1, 0) if local else (self._mesh.data_size, self._mesh.data_rank)
            share = self._model.feed.share(given, ranks, rank, has_function)
            return share, share.batch, (share.count, share.tokens, share.targets, share.sample if local else None)

        own, proposals = self.agree(call, local, propose)
        counts, tokens, targets, samples = zip(*proposals, strict=True)
        sample = next((sample for sample in samples if sample is not None), None)
        return SplitBatch(call, own, max(counts), sample, sum(tokens), sum(targets))

    def run(self, portion: SplitBatch, read: Reader, report: Callable[[], T], training: bool = False) -> list[T]:
        """Run this rank's micro-batches, and collect every rank's report on them.

        After an error in `read`, the rank first finishes the collectives that the others wait in.
        """
        failures: list[Exception] = []

        lockstep = TPConsistencyCheck(self._mesh.group("tensor"))

        @phase("loss")
        def work(indices: list[int], output: Output) -> torch.Tensor | None:
            if failures or not indices:
                return None
            reading = _is_reading.set(True)
            announce_reads(output, lockstep.announce)
            try:
                objective = read(output, indices)
                lockstep.announce("nothing more")
                return objective
            except Exception as error:
                lockstep.announce("failed")
                failures.append(error)
                return None
            finally:
                _is_reading.reset(reading)

        def report_or_fail() -> T:
            if failures and not isinstance(failures[0], OtherRankFailed):
                raise failures[0]
            return report()

        @phase("data")
        def micro_batch(number: int) -> Any:
            return portion.share.micro_batch(number, self._mesh.device, portion.sample)

        with self.running(training), sync_free_masks(self._model.found.way.attention, self._mesh.device):
            key = (*self.next_key(portion.call), self._mesh.data_rank)
            ScheduleRunner(self._model, portion.count, micro_batch, work, training).run(key, self._mesh.device)
        return all_gather_call(portion.call, report_or_fail)

    @contextmanager
    def running(self, training: bool) -> Iterator[None]:
        """Around passes through the model, which an exception leaves in the middle of their collectives."""
        # The engine's precision and gradients are its own, whatever the caller has switched on around it.
        with torch.inference_mode(False), torch.autocast(self._mesh.device.type, enabled=False):
            try:
                with torch.set_grad_enabled(training), naming_remedies(), disable_cudnn_sdpa():
                    yield
            except BaseException as error:
                self._is_out_of_step, self.has_masters = self._mesh.size > 1, False
                self._model.links.fail(error)
                self._model.data_parallel.abandon()
                self.has_masters = True
                raise


def refuse_if_nested(call: str) -> None:
    """Ranks call a loss different numbers of times, so collectives inside one would hang."""
    if _is_reading.get():
        raise Refusal(
            f"`{call}` was called inside a loss or score function. Call it before, and put its result in the batch."
        )

"""Taking one batch through the model: the same micro-batches and collectives for step, evaluate and score."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from plait import seeds
from plait.data.batch import Batch
from plait.data.micro_batch import lay_out
from plait.data.packing import Bundle, Packing
from plait.distributed.collectives import keep_and_tell, together
from plait.distributed.mesh import Mesh
from plait.engine.build import Built
from plait.engine.lockstep import Lockstep, OtherRankFailed
from plait.engine.output import Output, announce_reads
from plait.errors import PlaitError, Refusal

T = TypeVar("T")

Reader = Callable[[Output, list[int]], torch.Tensor | None]
"""Gets a micro-batch's output and the indices of its rows; returns what backward starts from, if anything."""

_is_reading = ContextVar("is_reading", default=False)


@dataclass(frozen=True)
class Portion:
    """This rank's part of a batch, and the totals that the ranks agreed on."""

    call: str
    batch: Batch
    packing: Packing
    bundles: list[Bundle]
    """One for each micro-batch. Every rank has as many; an empty one is filler."""
    tokens: int
    targets: int


class _Proposal(NamedTuple):
    fingerprint: bytes | None
    micro_batches: int
    tokens: int
    targets: int


class Passes:
    def __init__(self, built: Built, mesh: Mesh, seed: int) -> None:
        self._built, self._mesh, self._seed = built, mesh, seed
        self._calls: Counter[str] = Counter()
        self._is_out_of_step = False

    def share_out(self, call: str, given: Mapping[str, Any], local: bool, whole_rows: bool) -> Portion:
        """`whole_rows` is for a user's function, which must get each row and group in one piece."""
        refuse_if_nested(call)
        if self._is_out_of_step:
            raise PlaitError(
                "An earlier call ended in the middle of its collectives, so the ranks may be out of step. "
                "The weights are whole: export them, and build a new engine."
            )
        own, proposals = keep_and_tell(
            f"{call}(local=True)" if local else call, lambda: self._propose(given, local, whole_rows)
        )
        firsts: dict[int, int] = {}
        for rank, proposal in enumerate(proposals):
            first = firsts.setdefault(self._mesh.data_rank_of(rank) if local else 0, rank)
            if proposal.fingerprint != proposals[first].fingerprint:
                remedy = (
                    "They hold one model between them, so pick a rank's rows by engine.data_rank."
                    if local
                    else "Pass the whole batch on every rank, or pass local=True if each rank has rows of its own."
                )
                raise Refusal(f"Ranks {first} and {rank} passed different batches to `{call}`. {remedy}")
        batch, packing, bundles = own
        _, counts, tokens, targets = zip(*self._mesh.of_speakers(proposals), strict=True)
        filler = [Bundle()] * (packing.agreed_count(counts) - len(bundles))
        return Portion(call, batch, packing, bundles + filler, sum(tokens), sum(targets))

    def run(self, portion: Portion, read: Reader, report: Callable[[], T], training: bool = False) -> list[T]:
        """Run this rank's micro-batches, and collect every rank's report on them.

        After an error in `read`, the rank first finishes the collectives that the others wait in.
        """
        failures: list[Exception] = []

        lockstep = Lockstep(self._mesh.group("tensor"))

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

        # The engine's precision and gradients are its own, whatever the caller has switched on around it.
        with torch.inference_mode(False), torch.autocast(self._mesh.device.type, enabled=False):
            try:
                with torch.set_grad_enabled(training):
                    self._run_micro_batches(portion, work, training)
            except BaseException:
                self._built.data_parallel.abandon()
                self._is_out_of_step = self._mesh.size > 1
                raise
        return together(portion.call, report_or_fail)

    def _propose(
        self, given: Mapping[str, Any], local: bool, whole_rows: bool
    ) -> tuple[tuple[Batch, Packing, list[Bundle]], _Proposal]:
        batch = Batch(given, self._built.limits)
        packing = self._built.packing.suited_to(batch)
        ranks, rank = (1, 0) if local else (self._mesh.data_size, self._mesh.data_rank)
        bundles = packing.fill(packing.shares(batch, ranks, whole_rows)[rank])
        rows = [row for bundle in bundles for row in bundle.rows]
        fingerprint = None if self._mesh.size == (self._mesh.data_size if local else 1) else batch.fingerprint()
        proposal = _Proposal(fingerprint, len(bundles), sum(map(len, rows)), sum(row.targets for row in rows))
        return (batch, packing, bundles), proposal

    def _run_micro_batches(self, portion: Portion, work: Callable[..., torch.Tensor | None], training: bool) -> None:
        built, mesh = self._built, self._mesh
        self._calls[portion.call] += 1
        key = (self._seed, portion.call, self._calls[portion.call], mesh.data_rank)
        built.root.train(training)
        for number, bundle in enumerate(portion.bundles):
            micro = lay_out(portion.batch, bundle, portion.packing, mesh.device)
            built.data_parallel.before_micro_batch(is_last=number == len(portion.bundles) - 1)
            with seeds.keyed(*key, number, device=mesh.device):
                objective = built.root(micro, partial(work, micro.indices))
                if objective.requires_grad:
                    objective.backward()
        built.data_parallel.finish(with_gradients=training)
        if training:
            built.copies.add_up()


def refuse_if_nested(call: str) -> None:
    """Ranks call a loss different numbers of times, so collectives inside one would hang."""
    if _is_reading.get():
        raise Refusal(
            f"`{call}` was called inside a loss or score function. Call it before, and put its result in the batch."
        )

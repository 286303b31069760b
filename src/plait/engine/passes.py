"""Taking one batch through the model: the same micro-batches and collectives for step, evaluate and score."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from plait import seeds
from plait.data.batch import Batch
from plait.data.micro_batch import lay_out
from plait.data.packing import Bundle, Packing
from plait.distributed.collectives import together
from plait.distributed.mesh import Mesh
from plait.engine.build import Built
from plait.engine.output import Output
from plait.errors import Refusal

Reader = Callable[[Output, list[int]], torch.Tensor | None]
"""Gets a micro-batch's output and the indices of its rows; returns what backward starts from, if anything."""


@dataclass(frozen=True)
class Share:
    """This rank's part of a batch, and the totals that the ranks agreed on."""

    batch: Batch
    packing: Packing
    bundles: list[Bundle]
    """One for each micro-batch. Every rank has as many; an empty one is filler."""
    tokens: int
    targets: int


def share_out(call: str, built: Built, mesh: Mesh, given: Mapping[str, Any], local: bool) -> Share:
    own: list[tuple[Batch, Packing, list[Bundle]]] = []

    def propose() -> tuple[bytes | None, int, int, int]:
        batch = Batch(given, built.limits)
        packing = built.packing.suited_to(batch)
        share = packing.shares(batch, 1)[0] if local else packing.shares(batch, mesh.data_size)[mesh.data_rank]
        bundles = packing.fill(share)
        own.append((batch, packing, bundles))
        rows = [row for bundle in bundles for row in bundle.rows]
        fingerprint = None if local or mesh.size == 1 else batch.fingerprint()
        return fingerprint, len(bundles), sum(map(len, rows)), sum(row.targets for row in rows)

    fingerprints, counts, tokens, targets = zip(
        *together(f"{call}(local=True)" if local else call, propose), strict=True
    )
    if other := next((rank for rank, mark in enumerate(fingerprints) if mark != fingerprints[0]), None):
        raise Refusal(
            f"Ranks 0 and {other} passed different batches to `{call}`. Pass the whole batch on every rank, "
            "or pass local=True if each rank has rows of its own."
        )
    batch, packing, bundles = own[0]
    filler = [Bundle()] * (packing.agreed_count(counts) - len(bundles))
    return Share(batch, packing, bundles + filler, sum(tokens), sum(targets))


def run(
    built: Built, mesh: Mesh, share: Share, read: Reader, training: bool, key: tuple[int | str, ...]
) -> Exception | None:
    """An error in `read` is returned, not raised: the rank first finishes the collectives that others wait in."""
    failures: list[Exception] = []

    def work(indices: list[int], output: Output) -> torch.Tensor | None:
        try:
            return read(output, indices) if indices and not failures else None
        except Exception as error:
            failures.append(error)
            return None

    built.root.train(training)
    for number, bundle in enumerate(share.bundles):
        micro = lay_out(share.batch, bundle, share.packing, mesh.device)
        built.data_parallel.before_micro_batch(is_last=number == len(share.bundles) - 1)
        with seeds.keyed(*key, mesh.data_rank, number, device=mesh.device), torch.set_grad_enabled(training):
            objective = built.root(micro, partial(work, micro.indices))
            if training and objective.requires_grad:
                objective.backward()
    built.data_parallel.finish(with_gradients=training)
    return failures[0] if failures else None

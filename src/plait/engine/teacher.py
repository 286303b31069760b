"""Gives a student's loss the predictions of another engine, without logits in between.

The teacher runs on the rows of the student's own data rank, so its last hidden states never travel between data ranks
or stages. They wait on the host, and its head stays gathered for the student's loss to run.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from plait.config.layout import Layout, format_layout, tensor_mesh_shape
from plait.data.batch import Batch
from plait.data.images.rows import IMAGE_INPUTS
from plait.data.packing import LocalBatch
from plait.distributed.sync import run_on_all
from plait.engine.loss import Loss, LossFunction, refuse_if_nested
from plait.engine.step import StepRunner
from plait.errors import Refusal
from plait.kernels.lm_head import LMHead
from plait.parallel.model import CausalLMWithLoss
from plait.parallel.output import Output, TeacherStates, predictor_states, row_indices, set_teacher
from plait.parallel.parallelize import ParallelModel

WHOLE_LOGITS = (
    "The teacher's head can't run apart from its layers, so the logits of all its rows would have to be kept. "
    "Take a teacher of another family."
)
_CPU = torch.device("cpu")


class EngineParts(NamedTuple):
    model: ParallelModel
    runner: StepRunner
    layout: Layout


@contextmanager
def teaching(
    teacher: EngineParts,
    student: EngineParts,
    batch: Mapping[str, Any],
    loss: LossFunction | None,
    local: bool,
    trains: bool,
) -> Iterator[LossFunction]:
    """Yield the loss for the student's call on `batch`, whose `out` then has `divergence`."""
    refuse_if_nested("teacher=")
    _check_can_teach(teacher, student)
    split = partial(student.runner.local_batch, batch, local, has_function=True, trains=trains)
    indices, parsed = run_on_all("teacher", lambda: _rows_of(split()))
    root: Any = teacher.model.root
    heads: list[LMHead] = []
    states: dict[int, torch.Tensor] = {}
    targets = Counter[int]()
    for row in parsed.rows:
        targets[row.index] += row.targets

    def keep(out: Output, _: Any) -> Loss:
        head, whole = predictor_states(out)
        own = [indices[index] for index in row_indices(out)]
        on_host = whole[:, root.tp_state.activations.features].cpu()
        heads[:] = [head]
        states.update(zip(own, on_host.split([targets[index] for index in own]), strict=True))
        return Loss(whole.new_zeros(()), 0)

    def taught(out: Output, rows: dict[str, Any]) -> Loss:
        set_teacher(out, TeacherStates(heads[0], [states[index] for index in row_indices(out)]))
        return (loss or _forward_kl)(out, rows)

    has_run = teacher.runner.evaluate(_inputs_of(parsed, indices), keep, local=True).tokens > 0
    mesh = teacher.model.config.mesh
    with teacher.model.data_parallel.root_gathered() if has_run and mesh.is_last_stage(mesh.rank) else nullcontext():
        yield taught


def _check_can_teach(teacher: EngineParts, student: EngineParts) -> None:
    if not all(isinstance(each.model.root, CausalLMWithLoss) for each in (teacher, student)):
        raise Refusal("With teacher=, both engines must hold language models.")
    if teacher.model.config.backbone is None:
        raise Refusal(WHOLE_LOGITS)
    own, other = teacher.layout, student.layout
    splits = {
        (each.pipeline, each.tensor, each.tensor > 1 and (each.tensor_mode, tensor_mesh_shape(each)))
        for each in (own, other)
    }
    if len(splits) > 1 or own.context not in (1, other.context):
        raise Refusal(
            f"The teacher has {format_layout(own)} and the student {format_layout(other)}, so their heads lie on "
            "different ranks. Build the teacher with layout=student.layout."
        )


def _forward_kl(out: Output, rows: dict[str, Any]) -> Loss:
    return Loss((out.divergence().loss + out.balancing_loss).sum(), out.mask.sum())


def _rows_of(own: LocalBatch) -> tuple[list[int], Batch]:
    """Return the indices of this data rank's rows, and the batch that they are in."""
    assert isinstance(own.batch, Batch)
    return sorted(index for number in range(own.count) for index in own.micro_batch(number, _CPU).indices), own.batch


def _inputs_of(batch: Batch, indices: list[int]) -> dict[str, Any]:
    if not indices:
        return {}
    inputs = {key: values[indices] for key, values in ({"input_ids": batch.input_ids} | batch.per_token).items()}
    images = {row.index: row.images for row in batch.rows if row.images}
    return inputs | ({IMAGE_INPUTS: [images.get(index) for index in indices]} if images else {})

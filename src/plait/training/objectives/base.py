"""The class that every objective derives from, and the table of the built-in ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import isfinite
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from plait.config.data_formats import RowKind
from plait.config.recipe import Recipe
from plait.errors import Refusal, list_some

if TYPE_CHECKING:
    from torch import Tensor

    from plait.engine.loss import Result
    from plait.training.setup import Setup


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What an objective does in a step. The memory estimate and `plait plan` read this before any model is built."""

    dropout: bool = True
    """Whether the policy runs with its dropout. `setup.policy()` follows this."""
    reads_logits: bool = True
    """Whether the loss needs the language-model head. A classifier's doesn't, and it can't generate."""
    has_reference: bool = False
    """Whether the objective calls `setup.reference()`, which may put a frozen copy of the model on the ranks."""
    teacher: str | None = None
    """The name of the model that `setup.teacher()` builds."""
    reads: RowKind | None = None
    """This replaces the class's `reads`, for an objective whose settings decide that."""
    samples_per_prompt: int = 0
    """How many completions the objective generates for each prompt, and then trains on."""
    updates: int = 1
    """How often a step runs forward and backward over its batch."""
    scoring_passes: int = 0
    """How many forward passes without gradients a step makes besides, those of the reference included."""
    replays_head: bool = False
    """Whether the loss reads `out.logprobs`, which runs the head again in backward."""
    is_sft: bool = False
    """Whether the loss is plain cross-entropy, which has a perplexity and can teach new tokens at a higher rate."""
    heads: tuple[str, ...] = ()
    """The names of the linear heads that it adds to the policy, which `optimizer.groups` may match."""
    trains_on_prompts: bool = False
    """Whether the head also runs on the prompt of each chosen row."""
    eval_metrics: tuple[str, ...] | None = None
    """The metrics that a built-in objective's evaluation may have, by which a wrong `output.best` is refused early."""
    least_batch_size: int = 1
    """A smaller `train.batch_size` is refused."""
    has_pairs: bool = False
    """Whether each sample is two rows that share a micro-batch. plait sets this from the class's `reads`."""


class Objective:
    """Every rank has one, and makes the same calls on it. Its section of the recipe comes as keyword arguments."""

    Settings: ClassVar[Any] = None
    """A pydantic model of the objective's section, which checks its keys and gives their defaults."""
    reads: RowKind = "examples"
    """What the rows of the data are taken as."""
    adds_eos: ClassVar[bool] = True
    """Whether the texts of pairs end in an EOS."""
    joins_documents: ClassVar[bool] = True
    """Whether rows of `text` are joined into blocks. Otherwise each has its own, and so one value of each column."""
    loss: Any = None
    """A method `loss(out, rows)`, as `Engine.step` takes it. The default is cross-entropy."""
    state: Any = None
    """Plain data and tensors, which are saved with each checkpoint and are restored on resuming."""

    @classmethod
    def traits(cls, settings: Any) -> Traits:
        """Describes a step of this objective. `settings` has the keys of its section as attributes."""
        return Traits()

    def __init__(self, setup: Setup) -> None:
        self.engine = setup.policy()

    def prepare(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Returns the batch with whatever else the loss needs, such as another model's scores."""
        return batch

    def step(self, batch: dict[str, Any]) -> Result:
        """Trains on one batch, in one update or several. The result's metrics are logged as they are."""
        result = average_metrics(self.engine.step(self.prepare(batch), self.loss))
        return replace(result, metrics=self.derive_metrics(result.metrics))

    def evaluate(self, batch: dict[str, Any]) -> Result:
        """Measures a batch of `data.eval` without an update. The run weighs the batches by their counts."""
        return average_metrics(self.engine.evaluate(self.prepare(batch), self.loss))

    def evaluate_parts(self, batch: dict[str, Any], parts: Sequence[Tensor]) -> list[Result]:
        """Measures a batch with rows of several sources. Each part has a boolean for each row, and gets a result.

        `prepare` sees the whole batch, so that the results add up to that of `evaluate`.
        """
        import torch

        if type(self).evaluate is Objective.evaluate and self.reads != "prompts":
            mask = batch["attention_mask"]
            prepared = self.prepare(dict(batch))
            if mask.equal(torch.as_tensor(prepared.get("attention_mask", ())).to(mask)):  # the rows haven't moved
                return self._evaluate_prepared(prepared, parts)
        return [self.evaluate(rows_of(batch, part)) for part in parts]

    def _evaluate_prepared(self, batch: dict[str, Any], parts: Sequence[Tensor]) -> list[Result]:
        return [average_metrics(self.engine.evaluate(rows_of(batch, part), self.loss)) for part in parts]

    def derive_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Returns what to log, given the means over a step or over all of `data.eval`. A ratio of two belongs here."""
        return means

    def numbers(self, rows: Mapping[str, Any], column: str, default: float | None = None) -> Tensor:
        """Returns a column as a tensor on the rows' device, with `default` where a row has no value."""
        import torch

        from plait.kernels.uploads import upload

        if column not in rows and default is None:
            raise Refusal(f"The rows have no `{column}`. They have {list_some(list(rows), 20)}.")
        ids = rows["input_ids"]
        values = [_as_number(column, value, default) for value in rows.get(column, [None] * len(ids))]
        dtype = torch.float64 if self.engine.precision == "fp64" else torch.float32
        return upload(torch.tensor(values, dtype=dtype, device="cpu"), ids.device)

    Traits: ClassVar = Traits  # so that a user's class can return `cls.Traits(...)`, without an import


def _as_number(column: str, value: Any, default: float | None) -> float:
    """The cells of a table are text."""
    if value is None or not str(value).strip():
        if default is None:
            raise Refusal(f"A row has no `{column}`. Fill it in, or give numbers() a default.")
        return default
    if isinstance(value, list):
        raise Refusal(
            f"A row's `{column}` is a list, and not one number. Rows of `text` are joined into blocks, with a value "
            "for each of them, unless the objective's class has joins_documents = False."
        )
    with suppress(TypeError, ValueError, OverflowError):
        if isfinite(number := float({"true": 1, "false": 0}.get(str(value).strip().lower(), value))):
            return number
    raise Refusal(f"A row's `{column}` is {repr(value)[:40]}, not a number such as 0.5. data.transform can mend it.")


def rows_of(batch: dict[str, Any], part: Tensor) -> dict[str, Any]:
    """Returns the batch for the rows that `part` marks. What has no entry for each row stays whole."""
    from plait.data.batch import BaseBatch

    return BaseBatch(batch, len(part)).select(part.nonzero()[:, 0].tolist(), batch["input_ids"].device)


def mean_by_row(values: Tensor, mask: Tensor) -> Tensor:
    """Returns each row's mean over the mask, or 0 if that is empty."""
    return (values * mask).sum(1) / mask.sum(1).clamp(min=1)


def balancing_loss_of_pairs(out: Any) -> Any:
    """Returns each pair's mean balancing loss, which is 0 unless a mixture's config has one."""
    return mean_by_row(out.balancing_loss, out.mask).view(-1, 2).mean(1)


def with_nll_weight(batch: dict[str, Any]) -> dict[str, Any]:
    """Adds the factor that makes a sum over the chosen rows' targets their mean, once it is divided by the pairs."""
    from plait.data.batch import NO_TARGET

    chosen = batch["labels"][::2, 1:]
    return batch | {"nll_weight": len(chosen) / max(1, int((chosen != NO_TARGET).sum()))}


PAIR_METRICS = ("accuracy", "chosen_reward", "rejected_reward")


def pair_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    """Adds up the implicit rewards of pairs."""
    return {"accuracy": (chosen > rejected).sum(), "chosen_reward": chosen.sum(), "rejected_reward": rejected.sum()}


def average_metrics(result: Result) -> Result:
    return replace(result, metrics={name: total / (result.count or 1) for name, total in result.metrics.items()})


REGISTERED: dict[str, type[Objective]] = {}
ObjectiveClass = TypeVar("ObjectiveClass", bound=type[Objective])


def register_objective(name: str) -> Callable[[ObjectiveClass], ObjectiveClass]:
    """Makes a class the built-in objective `train.objective=NAME`, whose `Settings` are the recipe's section `NAME`."""

    def register(objective: ObjectiveClass) -> ObjectiveClass:
        if name in REGISTERED or name in Recipe.model_fields:
            raise ValueError(f"{objective.__module__} registers the objective {name!r}, but that name is taken.")
        REGISTERED[name] = objective
        return objective

    return register

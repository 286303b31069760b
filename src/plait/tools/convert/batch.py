"""The ranks and the batch. Other frameworks count rows per rank and pass; plait counts them per step."""

from dataclasses import dataclass, field

from plait.tools.convert.config import ConfigEntry
from plait.tools.convert.draft import RecipeDraft

NO_CONTEXT_PARALLEL = "plait doesn't split attention along the sequence; these ranks become data ranks"
OWN_PASSES = "plait splits a step into passes itself, by layout.micro_batch_tokens"


@dataclass
class BatchSettings:
    """What a config says of: total = per_rank x accumulation x data ranks."""

    total: ConfigEntry = field(default_factory=ConfigEntry)
    per_rank: ConfigEntry = field(default_factory=ConfigEntry)
    accumulation: ConfigEntry = field(default_factory=ConfigEntry)
    processes: ConfigEntry = field(default_factory=ConfigEntry)
    """On all axes together."""
    context: ConfigEntry = field(default_factory=ConfigEntry)
    """Ranks that share the same rows on an axis that plait lacks."""


def carry_batch(draft: RecipeDraft, batch: BatchSettings) -> None:
    """Call it once the other axes are set."""
    context = batch.context.value or 1
    batch.context.drop(NO_CONTEXT_PARALLEL if context > 1 else "turned off")
    _carry_processes(draft, batch.processes)
    data = draft.settings.get("layout.data")
    ranks = max(1, data // context) if data else None
    if batch.total.value:
        draft.carry("train.batch_size", batch.total)
        _compare_with_parts(draft, batch, ranks, context)
    elif batch.per_rank.value and not batch.accumulation.is_open:
        rows = batch.per_rank.value * batch.accumulation.or_default(1)
        draft.set("train.batch_size", rows * (ranks or 1), batch.total, batch.per_rank, batch.accumulation)
        if not ranks:
            draft.notes.append(
                f"The config doesn't say how many ranks ran it. train.batch_size={rows} counts the rows of all ranks, "
                "so it is right for one: multiply it by the number of data-parallel ranks that you had."
            )
    else:
        _explain_unknown(draft, batch, ranks)


def _carry_processes(draft: RecipeDraft, processes: ConfigEntry) -> None:
    if processes.value is None or processes.value < 1:
        processes.drop("left to the launcher; plait uses all visible GPUs")
        return
    model_ranks = draft.settings.get("layout.tensor", 1) * draft.settings.get("layout.pipeline", 1)
    data, left_over = divmod(processes.value, model_ranks)
    if left_over or draft.settings.get("layout.data", data) != data:
        processes.drop("the sizes of the config's axes don't multiply to it")
    else:
        draft.set("layout.data", data, processes)


def _compare_with_parts(draft: RecipeDraft, batch: BatchSettings, ranks: int | None, context: int) -> None:
    if batch.per_rank.value and batch.accumulation.value:
        implied, left_over = divmod(batch.total.value, batch.per_rank.value * batch.accumulation.value)
        if left_over or ranks not in (None, implied):
            draft.notes.append("The config's batch is not micro-batch x accumulation x ranks. The total is taken.")
        else:
            draft.set("layout.data", implied * context, batch.per_rank, batch.accumulation)
    batch.per_rank.drop(OWN_PASSES)
    batch.accumulation.drop(OWN_PASSES)


def _explain_unknown(draft: RecipeDraft, batch: BatchSettings, ranks: int | None) -> None:
    draft.set("train.batch_size", None, batch.total, batch.per_rank, batch.accumulation)
    for part in (batch.per_rank, batch.accumulation):
        part.drop("only one factor of train.batch_size, and the others are not in the config")
    factors = (
        (batch.per_rank.value, "rows per device"),
        (batch.accumulation.value, "accumulation steps"),
        (ranks, "data-parallel ranks"),
    )
    product = " x ".join(f"{name} ({value})" if value else name for value, name in factors)
    draft.notes.append(f"Set train.batch_size to the rows of a step over all ranks: {product}.")

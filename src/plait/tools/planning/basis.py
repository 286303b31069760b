"""What a plan has taken as given, in words."""

from plait.engine.estimate.demand import Workload
from plait.layout import format_bytes
from plait.models.tree import count_parameters
from plait.tools.planning.forecast import Forecaster
from plait.tools.planning.probed import ProbedModel
from plait.tools.planning.request import PlanRequest
from plait.training.recipe import Recipe


def describe_model(recipe: Recipe, probed: ProbedModel, precision: str) -> str:
    count, blocks = count_parameters(probed.model), len(probed.unprobed.blocks)
    size = f"{count / 1e9:,.1f}B" if count >= 1e9 else f"{count / 1e6:,.1f}M" if count >= 1e6 else f"{count:,}"
    how = f"{precision}, {recipe.optimizer.name}" + ", LoRA" * (recipe.model.lora is not None)
    how += ", and a frozen copy as the reference" * probed.unprobed.demand.has_reference
    return f"Model: {recipe.model.name}, {size} parameters in {blocks} blocks; {how}."


def describe_rows(recipe: Recipe, demand: Workload, is_sampled: bool, unread: str | None) -> str:
    rows, batch_size = demand.rows, recipe.train.batch_size
    assert rows is not None
    each = f"{rows.count // batch_size} for each of " * (rows.count > batch_size)
    counted = f"Rows: {rows.count:,} a step ({each}train.batch_size)"
    setting = "data.max_length" if recipe.data.max_length else "set data.max_length for another length"
    if not is_sampled:
        full = f"{counted}, each taken to have {rows.longest:,} tokens ({setting})."
        return f"{full} The data wasn't read: {unread}" if unread else full
    later = f" Later ones are unread, and must fit with up to {demand.longest_row:,} ({setting})."
    return (
        f"{counted}, like the first of data.train: {rows.mean:,.0f} tokens on average and {rows.longest:,} at most, "
        f"{rows.targets:.0%} of them targets.{later * (demand.longest_row > rows.longest)}"
    )


def describe_hardware(request: PlanRequest, forecaster: Forecaster, ranks: int) -> str:
    hardware, capacity = forecaster.hardware, forecaster.capacity(ranks)
    fewest = ", the fewest that fit," * (request.searches and not request.ranks)
    chosen = " --hardware names another." * (request.hardware is None)
    return f"Hardware: {hardware.description}; {ranks:,} rank(s){fewest} of {format_bytes(capacity)}.{chosen}"

"""Whether a model's experts can be spread over ranks, which needs grouped products and a trial on the tiny model."""

from dataclasses import replace
from typing import Any

from plait.config.layout import Layout, divisors
from plait.errors import Refusal
from plait.kernels.experts import GROUPED_EXPERTS
from plait.models.experts import fewest_experts, find_experts, is_mixture
from plait.models.quantization.qlora import Quantization
from plait.models.structure import find_blocks, tensors_with_names
from plait.names import enclosing
from plait.resolve.probe.runner import ExecutionConfig, ParityRunner


class NoExpertParallel(Refusal):
    """The model doesn't allow the layout's `expert`, and may run with 1."""


def most_expert_ranks(model: Any) -> int:
    """Return the most ranks that each get an expert, or 1 if the model's experts can't be spread."""
    fewest = fewest_experts(model)
    return fewest if fewest and not _why_no_fsdp_units(model) else 1


def allowed_expert_ranks(model: Any, layout: Layout) -> list[int]:
    """Return the values of `layout.expert` that the ranks can give, and with which each of them gets an expert."""
    most = most_expert_ranks(model)
    return [size for size in divisors(layout.shard_ranks) if size <= most]


def refuse_unfit_expert_size(model: Any, layout: Layout) -> None:
    if layout.expert == 1 or layout.expert in (sizes := allowed_expert_ranks(model, layout)):
        return
    if reason := _why_no_fsdp_units(model):
        raise expert_refusal(model, layout, reason)
    if find_experts(model):
        raise NoExpertParallel(
            f"layout.expert={layout.expert} is more than the {most_expert_ranks(model)} experts of a block. "
            f"On {layout.data_ranks} data ranks, set layout.expert to one of {', '.join(map(str, sizes))}."
        )
    if is_mixture(model):
        raise expert_refusal(model, layout, "its experts don't go through transformers' experts interface")
    raise expert_refusal(model, layout, "it is dense, and has no experts to spread")


def _why_no_fsdp_units(model: Any) -> str | None:
    """Unless each experts module is a unit of its own, FSDP would take different ranks' experts for copies."""
    found, blocks = find_experts(model), find_blocks(model)
    if outside := next((name for name in found if not enclosing(name, blocks)), None):
        return f"{outside} lies outside its blocks"
    weights = {own for experts in found.values() for own in experts.parameters()}
    tied = (names for own, names in tensors_with_names(model).items() if own in weights and len(names) > 1)
    return next((f"{names[0]} is tied to {names[1]}" for names in tied), None)


def probe_expert_parallel(model: Any, layout: Layout, runner: ParityRunner, execution: ExecutionConfig) -> None:
    """Two ranks stand for any number, since a model's own code never learns how many there are."""
    if layout.expert == 1:
        return
    if execution.experts != GROUPED_EXPERTS:
        fault = runner.fault(replace(execution, experts=GROUPED_EXPERTS))
        raise expert_refusal(model, layout, f"with its experts in grouped products {fault}")
    if not find_experts(runner.tiny):
        raise expert_refusal(model, layout, "its tiny copy has no experts to try it on")
    if fault := runner.fault(execution, layout=Layout(expert=2)):
        raise expert_refusal(model, layout, f"with its experts on two ranks {fault}")


def refuse_quantized_without_grouped_products(
    model: Any, quantization: Quantization | None, execution: ExecutionConfig
) -> None:
    """A model's own loop would dequantize a whole stack for each expert, and keep them all for backward."""
    stacks = [name for name in find_experts(model) if quantization and f"{name}.down_proj" in quantization.weights]
    if stacks and execution.experts != GROUPED_EXPERTS:
        raise Refusal(
            f"Quantized experts need grouped products, which the probe couldn't prove for {stacks[0]}. "
            "Drop model.quantize; layout.zero=3 and layout.offload save memory on any model."
        )


def expert_refusal(model: Any, layout: Layout, reason: str) -> Refusal:
    name = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    return NoExpertParallel(
        f"layout.expert={layout.expert} can't be used with this {name} model: {reason}. "
        "Set layout.expert=1; layout.zero=3 shards any model."
    )

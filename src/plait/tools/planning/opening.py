"""From a request to the model, the rows and the hardware that it is about."""

import torch

from plait.distributed import host, job
from plait.engine.choose import PRECISIONS, choose_precision
from plait.errors import Refusal
from plait.tools.planning.basis import describe_model, describe_rows
from plait.tools.planning.forecast import Forecaster
from plait.tools.planning.hardware import GPUS, HERE, Hardware, gpu_with
from plait.tools.planning.machine import measure_hardware
from plait.tools.planning.probed import ProbedModel
from plait.tools.planning.request import PlanRequest
from plait.tools.planning.timing import PassCounts
from plait.training.demand import make_workload, scores_with_reference
from plait.training.inputs import Inputs
from plait.training.objectives.choice import ObjectiveFactory
from plait.training.recipe import Recipe


def open_forecaster(request: PlanRequest) -> tuple[Forecaster, list[str]]:
    """With what has been taken as the model and as its rows, in words."""
    job.join("cpu")
    recipe = request.recipe
    inputs = Inputs(recipe)
    unread = sample_rows(recipe, inputs, ObjectiveFactory(recipe))
    precision: str
    if gpu := _gpu_of_the_table(request, inputs.parameters):
        device, precision = "cuda", recipe.train.precision or "bf16"
    else:
        device = job.pick_device(recipe.train.device, 1)
        precision = choose_precision(recipe.train.precision, torch.device(device))
    dtype = PRECISIONS[precision]
    demand = make_workload(recipe, inputs)
    probed = ProbedModel(inputs.fitted(recipe.model), dtype, device, demand, inputs.tokenizer_to_keep)
    is_sampled = any(sample.lengths for sample in inputs.samples)
    basis = [describe_model(recipe, probed, precision), describe_rows(recipe, demand, is_sampled, unread)]
    return Forecaster(probed, gpu or measure_hardware(device, dtype), _passes(recipe), request.memory), basis


def sample_rows(recipe: Recipe, inputs: Inputs, objective: ObjectiveFactory) -> str | None:
    """Returns why it can't. A recipe is often planned far from its data."""
    try:
        if recipe.data.train:
            inputs.sample(*objective.reading)
    except Refusal as refusal:
        return str(refusal)
    return None


def _gpu_of_the_table(request: PlanRequest, parameters: int) -> Hardware | None:
    """`None` stands for this machine, which is meant unless the request describes another or plainly can't run here."""
    if request.hardware:
        return None if request.hardware == HERE else GPUS[request.hardware]
    recipe, memory = request.recipe, request.memory
    if recipe.train.device == "cpu" or torch.cuda.device_count():
        return None
    if (memory and request.searches) or recipe.train.device == "cuda" or (request.ranks or 1) > torch.get_num_threads():
        return gpu_with(memory)
    state = parameters * (4 if recipe.model.lora else 16)
    return gpu_with(memory) if state > host.host_memory().total else None


def _passes(recipe: Recipe) -> PassCounts:
    objective, scorings = recipe.train.objective, int(scores_with_reference(recipe))
    if objective == "ppo":
        return PassCounts(recipe.ppo.epochs, scorings + 1, replays_head=True)
    if objective == "grpo":
        return PassCounts(recipe.grpo.num_iterations, scorings + (recipe.grpo.num_iterations > 1), replays_head=True)
    return PassCounts(1, scorings, replays_head=objective == "dpo")

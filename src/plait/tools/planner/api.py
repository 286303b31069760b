"""`plait plan` forecasts the recipe's own layout, or those that a search finds."""

from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from plait.config.hardware import GPUS, HERE, Hardware, gpu_with
from plait.config.layout import Layout, format_bytes
from plait.config.recipe import Recipe
from plait.config.user_code import load_function
from plait.distributed import environment, job
from plait.distributed.sync import run_on_rank0
from plait.errors import Refusal
from plait.models.positions import declared_positions
from plait.resolve.auto_layout import choose_precision
from plait.resolve.memory.peak import MemoryEstimate, estimate_rank_memory
from plait.resolve.memory.remedies import remedies
from plait.resolve.probe.expert import refuse_unfit_expert_size
from plait.resolve.resolve import DeviceSpec
from plait.tools.dry_run import DryRun, make_resolver
from plait.tools.planner.correction import Correction
from plait.tools.planner.forecast import (
    Forecast,
    Forecaster,
    RemedyForecast,
    coverage_warnings,
    describe_experts,
    describe_hardware,
    describe_model,
    describe_rows,
    expert_warnings,
    generation_warnings,
    idle_warnings,
    memory_warnings,
    sample_prompt_warnings,
)
from plait.tools.planner.images import (
    TowerSummary,
    assumed_image_tokens,
    describe_images,
    summarize_tower,
    tower_warnings,
)
from plait.tools.planner.longest_row import LongestRow, longest_row, longest_row_on
from plait.tools.planner.machine import check_ranks_are_here, measure_hardware, on_this_machine, table_gpu_here
from plait.tools.planner.measurements import save_measurements
from plait.tools.planner.model import ProbedModel
from plait.tools.planner.race import Race, Trial, pick_distinct
from plait.tools.planner.request import PlanRequest, cannot_make, fixed_keys
from plait.tools.planner.search import LayoutSearch, nothing_fits
from plait.tools.planner.space import SearchSpace
from plait.tools.planner.timing import PassCounts
from plait.training.objectives.base import Traits
from plait.training.objectives.registry import ObjectiveFactory
from plait.training.workload import make_workload


def open_forecaster(request: PlanRequest, objective: ObjectiveFactory | None = None) -> tuple[Forecaster, list[str]]:
    """Also return the lines that say what has been taken as the model and as its rows."""
    job.join("cpu")
    recipe = request.recipe
    objective = objective or ObjectiveFactory(recipe)
    dry_run = DryRun(recipe, objective)
    if gpu := _choose_gpu(request, dry_run.inputs.parameters):
        device = DeviceSpec("cuda", recipe.train.precision or "bf16")
    else:
        here = job.pick_device(recipe.train.device, 1)
        device = DeviceSpec(here, choose_precision(recipe.train.precision, torch.device(here)))
    plan_file = recipe.model.plan
    assumed = assumed_image_tokens(request, dry_run.inputs)
    if assumed and request.tries:
        raise Refusal("--try needs real pictures to run a tower, and none were read. Give data.train with images.")
    workload = dry_run.workload
    if assumed:
        workload = make_workload(recipe, dry_run.inputs, objective.traits, dry_run.sample_prompts, assumed)
    spec = replace(
        dry_run.spec,
        plan=load_function("model.plan", plan_file) if plan_file else None,
        images=dry_run.inputs.has_images or bool(assumed),
        train_vision=recipe.model.train_vision,
    )
    resolver = make_resolver(spec, workload, device)
    dry_run.check_groups(resolver.source)
    if recipe.layout.offload_activations and recipe.layout.recompute == 0:  # a search wouldn't see this refusal
        resolver.make_plan(Layout(data=1, recompute=0, offload_activations=True))
    probed = ProbedModel(
        resolver, plan_file, [length for sample in dry_run.inputs.samples for length in sample.lengths]
    )
    basis = [
        describe_model(recipe, probed, device.precision),
        describe_rows(recipe, workload, bool(probed.lengths), dry_run.unread_reason),
        *describe_images(probed, is_assumed=bool(assumed)),
    ]
    hardware = gpu or measure_hardware(device.type, device.dtype, is_trying=bool(request.tries))
    hardware = replace(hardware, host_memory=request.host_memory or hardware.host_memory)
    return Forecaster(probed, hardware, _pass_counts(recipe, objective.traits), request.memory), basis


def _choose_gpu(request: PlanRequest, parameters: int) -> Hardware | None:
    """`None` stands for this machine, which is meant unless the request describes another or plainly can't run here."""
    if request.hardware:
        return None if request.hardware == HERE else GPUS[request.hardware]
    recipe, memory = request.recipe, request.memory
    if recipe.train.device == "cpu" or torch.cuda.device_count():
        return None
    if (memory and request.searches) or recipe.train.device == "cuda" or (request.ranks or 1) > torch.get_num_threads():
        return gpu_with(memory)
    state = parameters * (4 if recipe.model.lora else 16)
    return gpu_with(memory) if state > environment.host_memory().total else None


def _pass_counts(recipe: Recipe, traits: Traits) -> PassCounts:
    samples = 0 if recipe.rollout.server else traits.samples_per_prompt
    return PassCounts(traits.updates, traits.scoring_passes, traits.replays_head, samples)


@dataclass(frozen=True)
class PlanResult:
    forecasts: list[Forecast]
    """The fastest layout comes first."""
    stages: list[MemoryEstimate]
    """The memory of each pipeline rank under the first layout."""
    tokens: float
    """The tokens of one step."""
    hardware: str
    capacity: int
    """The memory of one rank."""
    fits: bool
    """Whether the first layout fits, with the margin. All that a search finds do."""
    basis: list[str]
    """The model, the rows and the hardware that were taken."""
    warnings: list[str]
    remedies: list[RemedyForecast]
    """If the recipe's own layout doesn't fit, the least drastic change to the training with which it would."""
    longest: LongestRow | None
    """The longest row that the first layout fits, if it fits any."""
    longest_of_all: LongestRow | None
    """The same for any layout of as many ranks."""
    max_positions: int | None
    """The model refuses longer rows."""
    declared_positions: int | None
    """Its config was made for rows up to this length."""
    tower: TowerSummary | None
    trials: dict[Layout, Trial]
    """What became of the layouts that were tried. They lead `forecasts`, in this order."""
    corrected_by: int
    """The number of earlier measurements that have corrected the estimated times."""


def run_planner(request: PlanRequest) -> PlanResult:
    job.join("cpu")
    request = on_this_machine(request) if request.tries else request
    objective = ObjectiveFactory(request.recipe)
    forecaster, basis = open_forecaster(request, objective)
    probed, layout = forecaster.probed, request.recipe.layout.as_layout()
    if request.searches:
        forecasts = search_layouts(request, forecaster)
    else:
        probed.confirm(layout := resolve_layout(layout, forecaster))
        forecasts = [forecaster(layout)]
    correction = Correction(request.recipe, forecaster)
    # Uncorrected estimates choose, or a layout that was once measured on a busy machine might never run again.
    race = _try_best(request, forecaster, forecasts) if request.tries else None
    trials = race.trials if race else {}
    by_layout = {each.layout: each for each in correction.applied_to(forecasts)}
    forecasts = [by_layout[each] for each in dict.fromkeys([*trials, *by_layout])]
    best, inputs = forecasts[0], probed.estimate_inputs(forecasts[0].layout)
    fits = trials[best.layout].fits if trials else forecaster.fits(best.layout)
    found = [] if fits or trials else _first_remedy(request.recipe.layout.as_layout(), forecaster)
    longest = longest_row(forecaster, best.layout)
    if of_all := longest_row_on(forecaster, best.layout.ranks, longest):
        of_all = of_all._replace(layout=_with_device_memory(of_all.layout, forecaster))
    return PlanResult(
        forecasts,
        [
            forecaster.after_auto_offload(inputs, estimate_rank_memory(*inputs, rank))[0]
            for rank in range(best.layout.pipeline)
        ],
        probed.rows.count * probed.rows.mean,
        forecaster.hardware.name,
        forecaster.capacity(best.layout.ranks),
        fits,
        [
            *basis,
            *describe_experts(probed.stats, best.layout),
            describe_hardware(request, forecaster, best.layout.ranks),
            *correction.describe(best),
            *(race.describe() if race else ()),
        ],
        [
            *(race.warnings(request.tries or 0) if race else correction.warnings(best)),
            *probed.warnings(best.layout),
            *memory_warnings(best, forecaster, found),
            *expert_warnings(best, forecaster),
            *tower_warnings(probed.stats),
            *idle_warnings(best, forecaster),
            *generation_warnings(best, forecaster),
            *sample_prompt_warnings(best, forecaster),
            *coverage_warnings(request.recipe, objective, forecaster, is_measured=bool(trials or correction.count)),
        ],
        found,
        longest,
        of_all,
        probed.max_positions(best.layout),
        declared_positions(probed.model.config),
        summarize_tower(probed.stats),
        trials,
        correction.count,
    )


def _try_best(request: PlanRequest, forecaster: Forecaster, forecasts: list[Forecast]) -> Race:
    """Run the best layouts, and keep what they took. On a GPU of the table that also serves `--hardware NAME`."""
    check_ranks_are_here(request.recipe, forecasts[0].layout.ranks)
    race, layouts = Race(request.recipe, forecaster), pick_distinct(forecasts, request.tries or 0)
    # These need collectives, so they come first. Ctrl-C leaves the ranks at different calls.
    estimates: list[tuple[Correction, Forecast]] = []
    for hardware in filter(None, [forecaster.hardware, table_gpu_here(forecaster.hardware.device)]):
        estimate = replace(forecaster, hardware=hardware)
        correction = Correction(request.recipe, estimate)
        estimates += ((correction, estimate(layout)) for layout in layouts)

    def save() -> None:
        known = {layout: own.seconds for layout, own in race.trials.items() if own.seconds or own.is_out_of_memory}
        new = [own.measurement(each, known[each.layout]) for own, each in estimates if each.layout in known]
        save_measurements(new)

    try:
        race.run(layouts)
    except KeyboardInterrupt:
        if not dist.is_initialized() or dist.get_rank() == 0:
            save()
            race.log_standings()
        raise
    run_on_rank0("plan", save)
    return race


def _first_remedy(given: Layout, forecaster: Forecaster) -> list[RemedyForecast]:
    for remedy in remedies(forecaster.probed.stats):
        changed = forecaster.with_remedy(remedy)
        if changed.fits(layout := resolve_layout(given, changed)):
            return [RemedyForecast(remedy, changed(layout))]
    return []


def resolve_layout(layout: Layout, forecaster: Forecaster) -> Layout:
    """Fill the layout in as `plait train` would, for the ranks that it would start."""
    hardware = forecaster.hardware
    gpus = hardware.per_machine if hardware.name == HERE and hardware.device == "cuda" else 0
    layout = layout.on(layout.ranks if layout.data else max(gpus, layout.ranks))
    return forecaster.probed.resolver.choose_layout(layout, forecaster.capacity(layout.ranks), hardware.host_memory)


def search_layouts(request: PlanRequest, forecaster: Forecaster) -> list[Forecast]:
    probed, own = forecaster.probed, request.recipe.layout.as_layout()
    if own.expert > probed.most_expert_ranks:
        refuse_unfit_expert_size(probed.model, own)
    space = SearchSpace.of(forecaster, fixed_keys(request.recipe))
    search = LayoutSearch(forecaster, space)
    forecasts = search.fastest(request.ranks) if request.ranks else []
    if not forecasts:
        probed.confirm(own)  # the settings may be at fault, not the memory
        if request.ranks and not any(space.widened().meshes(request.ranks)):
            raise cannot_make(request.recipe, request.ranks)
        fewest = search.fewest_ranks()
        if request.ranks or not fewest:
            raise nothing_fits(request, search, fewest)
        forecasts = search.fastest(fewest)
    probed.stats.workload.optimizer_spec.check_layout(forecasts[0].layout)
    return [each._replace(layout=_with_device_memory(each.layout, forecaster)) for each in forecasts]


def _with_device_memory(layout: Layout, forecaster: Forecaster) -> Layout:
    """Without `device_memory`, `offload=auto` would fill the whole device."""
    if layout.offload != "auto" or forecaster.given_memory in (None, forecaster.hardware.memory):
        return layout
    told = format_bytes(forecaster.capacity(layout.ranks)).replace(" ", "")
    return replace(layout, device_memory=told) if layout.device_memory == "all" else layout

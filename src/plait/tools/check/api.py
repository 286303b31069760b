"""`plait.check` and `plait check` start here: they work out what is to be checked, and launch its ranks."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plait.config.layout import Layout
from plait.config.quantization import Quantize
from plait.config.recipe import TrainSection
from plait.config.values import parse_duration
from plait.cpu.imports import paused_gc
from plait.errors import RankLost, Refusal
from plait.tools.check.config import CheckConfig, shrink_layout
from plait.tools.check.verdict import Crash, Verdict
from plait.training.recipes import read_recipe
from plait.training.run.folder import RunFolder

if TYPE_CHECKING:
    from torch import nn

    from plait.plan.plan import Plan

_HANG_TIMEOUT = 120
_MOST_CPU_RANKS = 16


def check(
    model: "str | os.PathLike[str] | Mapping[str, Any] | nn.Module",
    *,
    layout: Layout | None = None,
    plan: "Callable[[Plan], object] | None" = None,
    lora: Mapping[str, Any] | None = None,
    quantize: Quantize | None = None,
    freeze: str | Sequence[str] | None = None,
    images: bool | None = None,
    train_vision: bool | None = None,
    moe_router_bias_update_rate: float | None = None,
    keep_replacements: bool = False,
    on_device: bool = False,
    precision: str | None = None,
    device: str | None = None,
) -> Verdict:
    """Train a tiny copy of the model on local ranks, and compare it with the same copy trained in one process.

    Args:
        model: a hub name, a folder or a model already built; or a recipe, as its file, a dict or a run's folder.
        layout: this and the next seven are as `Engine` takes them, and win over a recipe's.
        images: by default the recipe's rows decide. Without data, both pictures and text are checked if they can be.
        keep_replacements: for replacements that are meant to change the numbers. The reference gets them too.
        on_device: runs the layout as it is on the run's devices, in its precision and with its fast paths.
        precision: this and `device` are those of the run, as `Engine` takes them, and win over a recipe's.
    """
    if not isinstance(layout, Layout | None):
        raise Refusal(f"layout is a {type(layout).__name__}; pass a plait.Layout, such as Layout(data=2, zero=3).")
    if not (plan is None or callable(plan)):
        raise Refusal("plan= takes a function that gets the built-in Plan and edits it.")
    given: dict[str, Any] = {"layout": layout, "plan": plan, "lora": lora, "quantize": quantize, "freeze": freeze}
    given |= {"precision": precision, "device": device, "moe_router_bias_update_rate": moe_router_bias_update_rate}
    given |= {"images": images, "train_vision": train_vision}
    given = {key: value for key, value in given.items() if value is not None}
    return start_check(
        replace(_make_config(model), keeps_replacements=keep_replacements, is_on_device=on_device, **given)
    )


def start_check(config: CheckConfig) -> Verdict:
    # torch loads only now, so that a recipe's refusals come at once.
    with paused_gc("plait.distributed.job"):
        from plait.distributed import job

    wanted = job.fit_layout_to_job(config.layout, config.device)
    if config.is_on_device:
        return _on_device(replace(config, layout=wanted))
    verdict = Verdict({})
    for layout in [wanted] if job.running_ranks() else shrink_layout(wanted):
        result = _launch(replace(config, layout=wanted), layout, "cpu", _HANG_TIMEOUT)
        verdict = verdict.followed_by(result)
        if not verdict.ok:
            break
    return verdict


def _on_device(config: CheckConfig) -> Verdict:
    import torch

    from plait.distributed import job

    ranks = config.layout.ranks
    if config.device is None and torch.version.cuda and not torch.cuda.device_count():
        raise Refusal(
            "This build of torch is for GPUs, but it sees none: look at the driver and at CUDA_VISIBLE_DEVICES. "
            "To check the CPU, set train.device=cpu."
        )
    if not job.running_ranks() and job.pick_device(config.device, ranks) == "cpu" and ranks > _MOST_CPU_RANKS:
        raise Refusal(
            f"--on-device runs the layout's {ranks:,} ranks as they are, which is too many for this machine's CPU. "
            "Start it under torchrun or srun on the job's machines, or leave --on-device out to check a smaller layout."
        )
    train = config.recipe.train if config.recipe else TrainSection()
    return _launch(config, config.layout, config.device, parse_duration(train.hang_timeout))


def _make_config(model: Any) -> CheckConfig:
    if isinstance(model, Mapping):
        return CheckConfig.of(read_recipe(model))
    if isinstance(model, str | os.PathLike):
        path = Path(model).expanduser()
        is_recipe = path.suffix in (".yaml", ".yml") or os.path.isfile(path) or os.path.isfile(RunFolder(path).recipe)  # noqa: PTH113
        return CheckConfig.of(read_recipe(path if is_recipe else {"model.name": os.fspath(model)}))
    from transformers import PreTrainedModel

    from plait.models.structure import meta_copy

    if not (isinstance(model, PreTrainedModel) and hasattr(model, "generate")):
        raise Refusal(
            f"A {type(model).__name__} has no config to build a tiny model from. Pass a recipe, or a causal "
            "language model of transformers: its name, its folder or the model itself."
        )
    return CheckConfig(meta_copy(model))


def _launch(config: CheckConfig, layout: Layout, device: Any, hang_timeout: float) -> Verdict:
    from plait.distributed.launch import launch

    with tempfile.TemporaryDirectory(prefix="plait-check-") as folder:
        try:
            return launch(_run_on_rank, layout.ranks, config, layout, folder, device=device, hang_timeout=hang_timeout)
        except Crash as crash:
            return crash.args[0]
        except RankLost as error:
            return Verdict({}, str(error))


def _run_on_rank(config: CheckConfig, layout: Layout, folder: str) -> Verdict:
    from plait.tools.check.on_device.run import run_device_check
    from plait.tools.check.run import run_check

    if config.is_on_device:
        return run_device_check(config, Path(folder))
    return run_check(config, layout, Path(folder))

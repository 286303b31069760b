"""`plait train`, `plait plan` and `plait check` resolve a recipe in one way."""

import inspect
import json
import random
import shutil
from dataclasses import fields
from unittest.mock import patch

import pytest
import yaml

import plait
from plait.data.packing import PackingMode
from plait.engine.config import EngineConfig
from plait.models.ref import ModelRef
from plait.resolve.memory.peak import estimate_peak_memory
from plait.resolve.memory.workload import Workload, estimate_micro_batches
from plait.resolve.model import ModelSpec
from plait.resolve.resolve import DeviceSpec, Resolver, resolve
from plait.tools.planner.api import run_planner
from plait.tools.planner.request import PlanRequest
from plait.training.recipes import read_recipe
from tests.support import pool
from tests.support.models import tiny, tiny_config
from tests.support.runs import as_arguments, command, small_run

OBJECTIVES = ("sft", "dpo", "reward", "grpo")


def draw_recipe(seed, tokenizer_folder, folder):
    """The model has about 100M parameters, and a rank has from too little memory to plenty."""
    draw, objective = random.Random(seed), OBJECTIVES[seed % len(OBJECTIVES)]
    shutil.copytree(tokenizer_folder, folder / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"hidden_size": 1536, "num_hidden_layers": 4, "max_position_embeddings": 4096, "vocab_size": 301}
    sizes |= {"gradient_checkpointing": True} if seed % 3 == 1 else {}
    family = draw.choice(["gpt2", "llama", "mistral"])
    tiny_config(family, **sizes | ({} if family == "gpt2" else {"intermediate_size": 4096})).save_pretrained(
        folder / "model"
    )

    longest = draw.choice([10, 300, 1000])
    keys = {"sft": ["prompt", "completion"], "grpo": ["prompt"]}.get(objective, ["prompt", "chosen", "rejected"])
    rows = [{key: f"{key}{' cat' * draw.randint(1, longest)}" for key in keys} for _ in range(8)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text("def reward(completions, **_):\n    return [0.0] * len(completions)\n")
    return {
        "model.name": str(folder / "model"),
        "model.pretrained": False,
        "data.train": str(folder / "rows.jsonl"),
        "train.device": "cpu",
        "train.objective": objective,
        "train.batch_size": draw.choice([2, 8]),
        "train.precision": draw.choice(["fp32", "bf16"]),
        "optimizer.name": draw.choice(["adamw", "sgd"]),
        "layout.device_memory": f"{round(800 * 2 ** draw.uniform(0, 3))}MiB",
        "output.dir": str(folder / "run"),
        **draw.choice([{"layout.data": 2}] * 3 + [{"layout.tensor": 2}, {"layout.pipeline": 2}]),
        **draw.choice([{}, {}, {"model.lora.rank": 16}]),
        **({"grpo.reward": f"{folder}/reward.py:reward"} if objective == "grpo" else {}),
    }


def choices_of_the_commands(recipes):
    """Each command is stopped once it has its layout. The estimate for that layout shows any drift in its inputs."""
    choose_layout, choices = Resolver.choose_layout, []

    def choose_and_stop(self, *arguments):
        chosen = choose_layout(self, *arguments)
        micro = estimate_micro_batches(self.stats.workload.rows, chosen)
        choices.append((chosen, round(estimate_peak_memory(self.stats, chosen, micro).peak)))
        raise plait.Refusal("The layout is chosen.")

    def plan(recipe):
        run_planner(PlanRequest.of(read_recipe(recipe), None, None, None))

    with (
        patch.object(Resolver, "choose_layout", choose_and_stop),
        patch("plait.resolve.peak_flops._SECONDS_A_TRIAL", 0),
    ):
        for recipe in recipes:
            for run in (plait.train, plan, plait.check):
                with pytest.raises(plait.Refusal, match="The layout is chosen"):
                    run(recipe)
    return choices


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 80), marks=pytest.mark.sweep)], ids=str)
def test_train_plan_and_check_choose_one_layout_for_drawn_recipes(seeds, gpt2_folder, tmp_path):
    recipes = [draw_recipe(seed, gpt2_folder, tmp_path / str(seed)) for seed in seeds]
    choices = pool.launch(choices_of_the_commands, 2, recipes, device="cpu")
    for seed, recipe, train, plan, check in zip(seeds, recipes, *(choices[n::3] for n in range(3)), strict=True):
        assert train == plan == check, recipe
        assert train[0].recompute == 1 or seed % 3 != 1, "the config asks for gradient checkpointing"
    for key in ("zero", "recompute", "micro_batch_tokens"):
        assert len({getattr(layout, key) for layout, _ in choices}) > 1, f"the draws never change {key}"


@pytest.mark.usefixtures("logging_as_it_was", "pooled_ranks")
def test_the_commands_report_the_layout_that_they_share_and_warn_when_it_cannot_fit(gpt2_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("plait.resolve.peak_flops._SECONDS_A_TRIAL", 0)
    arguments = as_arguments(small_run(gpt2_folder, tmp_path) | {"train.steps": 1, "layout.device_memory": "100MiB"})
    plan, run, check = command("plan", *arguments, "--json"), command("train", *arguments), command("check", *arguments)
    assert "like the first of data.train" in plan.stderr
    assert "won't fit" in plan.stderr
    assert run.stderr.index("unlikely to fit") < run.stderr.index("Running in fp32")
    chosen = yaml.safe_load((tmp_path / "run" / "recipe.yaml").read_text())["layout"]
    assert json.loads(plan.stdout)["layouts"][0]["layout"] == chosen
    assert chosen["recompute"] == 1
    assert f"layout.zero={chosen['zero']} layout.recompute=1" in check.stdout


def test_a_model_is_resolved_for_many_gpus_without_ranks_or_weights(tmp_path):
    tiny_config("llama", hidden_size=6144, intermediate_size=16384, num_hidden_layers=8).save_pretrained(tmp_path)
    spec = ModelSpec(ModelRef(str(tmp_path), pretrained=False))
    with patch("torch.distributed.get_world_size", side_effect=AssertionError("there is no job")):
        resolved = resolve(spec, plait.Layout(data=8, tensor=2), Workload(), DeviceSpec("cuda", "bf16"), 8 * 2**30)
    assert resolved.layout.zero >= 2
    assert resolved.probe.tensor.regions
    assert "split(weight" in str(resolved.plan)
    assert all(parameter.is_meta for parameter in resolved.source.hf_model.parameters())


def test_an_engines_config_has_the_arguments_and_defaults_of_an_engine():
    model, *options = inspect.signature(plait.Engine).parameters.values()
    defaults = {field.name: field.default for field in fields(EngineConfig) if field.name != model.name}
    assert defaults == {option.name: option.default for option in options}


@pytest.mark.parametrize(("scales_by_place", "packing"), [(False, PackingMode.PACKED), (True, PackingMode.PADDED)])
def test_a_backbone_that_transformers_cannot_name_is_found_by_its_embeddings(scales_by_place, packing):
    """Llama 4 may scale attention from the 8,192nd place of a packed sequence on, which the probe must see too."""
    sizes = {"head_dim": 4, "intermediate_size_mlp": 38, "num_local_experts": 2, "no_rope_layers": [1, 0, 1]}
    model = tiny("llama4_text", attn_temperature_tuning=scales_by_place, **sizes)
    execution = EngineConfig(model=model, layout=plait.Layout(), device="cpu").resolve().probe.execution
    assert (execution.backbone, execution.packing) == ("model", packing)

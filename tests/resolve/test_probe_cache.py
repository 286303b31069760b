"""The probe's cache gives back what the probe found, and never a result for another model, plan or layout."""

import importlib.util
import os
import sys
from dataclasses import replace
from functools import wraps
from unittest import mock

import pytest
import torch
from transformers import modeling_rope_utils
from transformers.cache_utils import DynamicLayer
from transformers.integrations import sdpa_attention
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import plait
from plait import Layout, fast_paths
from plait.resolve.plan import default_plan
from plait.resolve.probe import cache_key as keys
from plait.resolve.probe import probe as probing
from plait.resolve.probe.cache import probe_cache_dir
from tests.support.models import FAMILIES, tiny
from tests.support.runs import command

LAYOUT = Layout(data=1, tensor=2, pipeline=2, sequence_parallel=True, recompute=0)
RESULT = probing.ProbeResult(probing.ExecutionConfig(), 64, probing.TPResult(), warnings=["A warning."])


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def probes(monkeypatch):
    """The calls of a stub that stands in for the probe."""
    calls = []
    monkeypatch.setattr(probing, "probe", lambda *args: calls.append(args) or RESULT)
    return calls


def run(model=None, layout=LAYOUT, edit=lambda plan: None):
    model = model or tiny("llama")
    edit(plan := default_plan(model, layout, "cpu"))
    return probing.cached_probe(model, plan, layout)


def test_a_hit_is_equal_to_what_the_probe_found(monkeypatch):
    found = run()
    assert found.tensor.regions
    assert found.stage_deps.before
    monkeypatch.setattr(probing, "probe", None)
    assert run() == found


@pytest.mark.parametrize("family", FAMILIES)
def test_other_weights_another_folder_and_other_memory_options_hit(family, probes):
    run(tiny(family))
    other = tiny(family, seed=1)
    other.config.name_or_path = other.name_or_path = "elsewhere"
    assert run(other, replace(LAYOUT, data=4, zero=3, micro_batch_tokens=8)) == RESULT
    assert len(probes) == 1


def test_each_thing_that_the_probe_reads_is_in_the_key(probes, monkeypatch):
    frozen, untied, flagged = (tiny("llama") for _ in range(3))
    frozen.model.norm.requires_grad_(False)
    untied.lm_head.weight = torch.nn.Parameter(untied.lm_head.weight.clone())
    flagged.model.layers[1].self_attn.is_causal = False
    models = [tiny("llama"), tiny("mistral"), tiny("llama", rms_norm_eps=0.1), frozen, untied, flagged]
    changes = [{"tensor": 3}, {"pipeline": 1}, {"sequence_parallel": False}, {"recompute": 1}, {"tensor": 4}]
    changes += [{"tensor": 4, "tensor_mode": "2d"}, {"pipeline_schedule": "zero-bubble"}]
    versions = [(keys, "_PLAIT_SOURCE"), (torch, "__version__"), (keys.transformers, "__version__")]
    for model in models:
        run(model)
    for change in changes:
        run(layout=replace(LAYOUT, **change))
    for owner, name in versions:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, "0")
            run(models[0])
    with monkeypatch.context() as patch:
        patch.setattr(modeling_llama, "repeat_kv", modeling_llama.rotate_half)
        run(models[0])
    with monkeypatch.context() as patch:
        patch.setattr(modeling_llama.LlamaPreTrainedModel, "_no_split_modules", ["LlamaMLP"])
        run(models[0])
    with fast_paths.disabled(fast_paths.FastPath.ONEDNN):
        run()
    run(edit=lambda plan: plan["*.mlp"].whole())
    assert len(probes) == len(list(probe_cache_dir().iterdir())) == len(models) + len(changes) + len(versions) + 4


def wrapped(function):
    return wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


class OwnMLP(modeling_llama.LlamaMLP):
    pass


UNKEYED = {
    "hook": lambda model, patch: model.model.norm.register_forward_hook(lambda *_: None),
    "forward": lambda model, patch: setattr(model.model.norm, "forward", model.model.norm.forward),
    "subclass": lambda model, patch: setattr(model.model.layers[0].mlp, "__class__", OwnMLP),
    "object in the config": lambda model, patch: setattr(model.config, "extra", object()),
    "patched method": lambda model, patch: patch(type(model), "forward", wrapped(type(model).forward)),
    "patched function": lambda model, patch: patch(modeling_llama, "rotate_half", wrapped(modeling_llama.rotate_half)),
    "patched registry": lambda model, patch: patch(
        modeling_rope_utils, "ROPE_INIT_FUNCTIONS", {"linear": wrapped(abs)}
    ),
    "patched masks": lambda model, patch: patch(ALL_MASK_ATTENTION_FUNCTIONS, "_local_mapping", {"sdpa": wrapped(abs)}),
    "patched attention": lambda model, patch: patch(sdpa_attention, "repeat_kv", wrapped(sdpa_attention.repeat_kv)),
    "patched cache": lambda model, patch: patch(DynamicLayer, "update", wrapped(DynamicLayer.update)),
    "global hook": lambda model, patch: patch(torch.nn.modules.module, "_global_forward_hooks", {0: print}),
    "patched torch": lambda model, patch: patch(torch.nn.functional, "silu", wrapped(torch.nn.functional.silu)),
}


@pytest.mark.parametrize("change", UNKEYED)
def test_a_model_with_code_of_the_users_is_probed_each_time(change, probes, monkeypatch):
    run(model := tiny("llama"))
    UNKEYED[change](model, monkeypatch.setattr)
    run(model), run(model)
    assert len(probes) == 3


def test_a_users_file_with_the_name_of_a_library_is_the_users_code(probes, tmp_path, monkeypatch):
    (file := tmp_path / "kernels.py").write_text("def rotate_half(x): return x")
    spec = importlib.util.spec_from_file_location("kernels", file)
    spec.loader.exec_module(own := importlib.util.module_from_spec(spec))
    run(model := tiny("llama"))
    monkeypatch.setitem(sys.modules, "kernels", own)
    monkeypatch.setattr(modeling_llama, "rotate_half", own.rotate_half)
    run(model), run(model)
    assert len(probes) == 3


def test_a_replacement_and_an_nn_sequential_are_probed_each_time(probes):
    for _ in range(2):
        run(edit=lambda plan: plan["model.norm"].replace(torch.nn.Identity().forward))
        run(torch.nn.Sequential(torch.nn.Linear(2, 2)), Layout())
    assert len(probes) == 4


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:-9], lambda text: "[]", lambda text: text.replace("A warning", "No warning")],
    ids=["truncated", "other JSON", "edited"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(damage, probes):
    run()
    (file,) = probe_cache_dir().iterdir()
    file.write_text(damage(file.read_text()))
    assert run() == run() == RESULT
    assert len(probes) == 2


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("can't start new thread")], ids=["memory", "threads"])
def test_a_trial_that_fails_by_chance_is_no_lasting_verdict(error, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("plait.resolve.probe.runner.run_on_threads", mock.Mock(side_effect=error))
        assert not run(layout=replace(LAYOUT, pipeline=1)).tensor.regions
    assert run(layout=replace(LAYOUT, pipeline=1)).tensor.regions


def test_a_cache_that_cannot_be_written_is_a_miss(probes, tmp_path):
    (tmp_path / "cache").touch()
    assert run() == run() == RESULT
    assert len(probes) == 2


def test_old_entries_are_removed_and_clearing_removes_all(probes):
    run()
    (old,) = probe_cache_dir().iterdir()
    os.utime(old, (0, 0))
    run(tiny("gpt2"))
    assert not old.exists()
    assert f"{probe_cache_dir()}: 1." in command("cache").stdout
    assert "Probe results removed: 1." in command("cache", "--clear").stdout
    run(tiny("gpt2"))
    assert len(probes) == 3


def test_an_engine_uses_the_cache_and_a_check_does_not(tmp_path):
    assert plait.check(tiny("llama"), device="cpu")
    assert not probe_cache_dir().exists()
    plait.Engine(tiny("llama"), device="cpu")
    assert len(list(probe_cache_dir().iterdir())) == 1

"""`plait check` raises no false alarm, shrinks large layouts, and refuses what it can't check."""

import json
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

import plait
from plait import Layout
from plait.kernels.fp64 import force_fp64
from plait.models.structure import find_layers
from plait.models.tiny import make_tiny_model, short_chunks
from plait.tools.check.config import shrink_layout
from tests.support.marks import sweep_except
from tests.support.models import FAMILIES, tiny, tiny_config
from tests.support.runs import command

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

EVERY_AXIS = Layout(data=2, zero=3, tensor=2, pipeline=2, sequence_parallel=True, recompute=1)
ALL_COMPARED = {"loss", "gradients", "norm", "update", "resume", "export"}
SCALED = """
import torch

class Scaled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, values):
        return 2 * self.inner(values)

def edit(plan):
    plan["transformer.h.1.mlp"].replace(Scaled)
"""


def folder_of(config, tmp_path):
    config.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.slow
@pytest.mark.parametrize("family", sweep_except(FAMILIES, "qwen3"))
@pytest.mark.usefixtures("pooled_ranks")
def test_no_false_alarm_on_eight_ranks(family, tmp_path):
    verdict = plait.check(folder_of(tiny_config(family), tmp_path), layout=EVERY_AXIS)
    assert verdict, verdict
    assert verdict.errors.keys() == ALL_COMPARED
    assert 0 < verdict.worst_error < 1e-10
    assert "layout.data=2" in verdict.remarks[0]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "layout",
    [
        Layout(data=1),
        Layout(data=4, replicas=2, zero=2),
        Layout(data=2, zero=3, offload="parameters"),
        Layout(data=1, tensor=4, tensor_mode="2d"),
        Layout(data=1, tensor=8, tensor_mode="3d"),
        Layout(data=1, pipeline=2, pipeline_schedule="interleaved"),
        Layout(data=1, pipeline=3, pipeline_schedule="zero-bubble"),
    ],
    ids=["alone", "hybrid", "offload", "2d", "3d", "interleaved", "zero-bubble"],
)
@pytest.mark.usefixtures("pooled_ranks")
def test_no_false_alarm_under_other_layouts(layout, tmp_path):
    verdict = plait.check(folder_of(tiny_config("llama", num_hidden_layers=6), tmp_path), layout=layout)
    assert verdict, verdict


@pytest.mark.parametrize("family", sweep_except(["gpt2", "llama"], "llama"))
@pytest.mark.usefixtures("pooled_ranks")
def test_lora_is_held_against_peft(family, tmp_path):
    layout = Layout(data=1, tensor=2)
    verdict = plait.check(folder_of(tiny_config(family), tmp_path), layout=layout, lora={"rank": 3, "dropout": 0.2})
    assert verdict, verdict
    assert verdict.errors.keys() == ALL_COMPARED


@pytest.mark.sweep
@pytest.mark.usefixtures("pooled_ranks")
def test_a_built_model_with_dropout_and_frozen_parts_is_checked_and_left_as_it_is():
    model = tiny("gpt2", resid_pdrop=0.3)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert plait.check(model, layout=Layout(data=2, zero=3), freeze="transformer.h.1")
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


@pytest.mark.usefixtures("pooled_ranks")
def test_an_unused_vision_tower_does_not_decay_under_zero(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=tiny_config("gemma3_text").to_dict(), vision_config=vision)
    verdict = plait.check(folder_of(config, tmp_path), layout=Layout(data=2, zero=3), images=False)
    assert verdict, verdict
    assert verdict.errors.keys() == ALL_COMPARED


@pytest.mark.slow
@pytest.mark.usefixtures("pooled_ranks")
def test_an_adapter_is_checked_on_a_wrapper_that_needs_an_image_and_has_a_bare_linear_projector(tmp_path):
    verdict = plait.check(folder_of(AutoConfig.for_model("blip-2"), tmp_path), layout=Layout(data=1), lora={"rank": 2})
    assert verdict, verdict
    assert verdict.errors.keys() == ALL_COMPARED


def test_a_vision_tower_that_is_larger_than_the_blocks_is_not_taken_for_them():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("git"))
    assert find_layers(model) == [f"git.encoder.layer.{number}" for number in range(6)]


def test_a_tiny_model_that_would_magnify_rounding_gets_smaller_weights():
    small = make_tiny_model(tiny("llama", initializer_range=1.0, num_hidden_layers=6), ["model.layers.5"]).double()
    states = small.get_input_embeddings()(torch.arange(3, 12)[None])
    with torch.no_grad(), force_fp64(torch.float64):
        plain, nudged = (small(inputs_embeds=states * (1 + size * states.sin())).logits for size in (0, 1e-9))
    assert (nudged - plain).abs().max() < 20e-9 * plain.abs().max()
    assert small.lm_head.weight.std() < 0.6


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (Layout(data=2, tensor=3), [(2, 1, 3, 1)]),
        (Layout(data=64), [(8, 1, 1, 1)]),
        (Layout(data=64, replicas=8), [(4, 2, 1, 1)]),
        (Layout(data=16, tensor=8), [(2, 1, 4, 1)]),
        (Layout(data=8, tensor=8, pipeline=16), [(2, 1, 2, 2)]),
        (Layout(data=4, tensor=16, tensor_mode="2d"), [(2, 1, 4, 1)]),
        (Layout(data=4, tensor=27, tensor_mode="3d", pipeline=4), [(2, 1, 8, 1), (1, 1, 8, 2)]),
    ],
)
def test_a_large_layout_shrinks_without_losing_an_axis(layout, expected):
    found = shrink_layout(layout)
    assert [(own.data, own.replicas, own.tensor, own.pipeline) for own in found] == expected
    assert {own.tensor_mode for own in found} == {layout.tensor_mode}


@pytest.mark.sweep
@pytest.mark.usefixtures("pooled_ranks")
def test_a_model_too_large_for_this_machine_is_checked_on_a_smaller_layout(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    folder = folder_of(AutoConfig.for_model("llama", num_hidden_layers=80, vocab_size=128256, **sizes), tmp_path)
    verdict = plait.check(folder, layout=replace(EVERY_AXIS, data=8, tensor=8, pipeline=16))
    assert verdict, verdict
    assert "1,024 ranks are reduced to these 8" in str(verdict)
    assert "split 100%" in str(verdict)


def test_the_command_fails_on_a_replacement_unless_told_that_it_is_meant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "edits.py").write_text(SCALED)
    words = [f"model.name={folder_of(tiny_config('gpt2'), tmp_path)}", "model.plan=edits.py:edit", "train.device=cpu"]
    failed = command("check", *words, "--json")
    report = json.loads(failed.stdout)
    assert (failed.exit_code, report["ok"], report["module"]) == (1, False, "transformer.h.1.mlp")
    assert report["first_difference"].startswith("transformer.h.1.mlp, in forward")
    assert report["worst_error"] > 1e-3
    assert "--keep-replacements" in report["remarks"][-1]
    passed = command("check", *words, "--keep-replacements")
    assert passed.exit_code == 0
    assert passed.stdout.splitlines()[-1].startswith("OK")


@pytest.mark.parametrize(
    ("family", "changes", "words", "message"),
    [
        ("llama", {}, ["layout.pipeline=16"], "needs a block for each stage"),
        ("llama", {}, ["model.freeze=[nothing]"], "matches no parameter"),
        ("llama", {}, ["model.freeze=*"], "Every parameter is frozen"),
        ("llama", {"head_dim": 3}, [], "can't be shrunk to a tiny model (RuntimeError"),
        ("t5", {}, [], "causal language model"),
    ],
    ids=["too many stages", "freeze", "all frozen", "no tiny model", "not causal"],
)
@pytest.mark.sweep
def test_what_cannot_be_checked_is_refused_with_the_reason(family, changes, words, message, tmp_path):
    folder = folder_of(tiny_config(family, **changes), tmp_path)
    result = command("check", f"model.name={folder}", "train.device=cpu", *words)
    assert result.exit_code == 2
    assert message in " ".join(result.stderr.split())


@pytest.mark.usefixtures("pooled_ranks")
def test_the_report_says_what_was_chosen_here_and_what_was_left_out(tmp_path):
    folder = folder_of(tiny_config("llama"), tmp_path)
    said = command("check", f"model.name={folder}", "train.device=cpu", "train.objective=dpo", "layout.zero=1").stdout
    assert "memory has decided layout.recompute." in said
    assert "train.objective=dpo isn't checked" in said


class PickyConfig(LlamaConfig):
    def validate(self):
        if self.max_position_embeddings < 64:
            raise ValueError("A validator has failed:\n    too few positions.\nMore words.")


@pytest.mark.usefixtures("pooled_ranks")
def test_a_tiny_model_whose_config_transformers_would_not_save_is_refused_with_the_cause():
    model = tiny("llama", max_position_embeddings=64)
    model.config.__class__ = PickyConfig
    with pytest.raises(plait.Refusal, match=r"shrunk to a tiny model \(.*A validator has failed: too few positions\)"):
        plait.check(model)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (torch.nn.Sequential(), {}, "no config to build a tiny model from"),
        ("any", {"layout": {"data": 2}}, "pass a plait.Layout"),
        ("any", {"plan": "edits.py:edit"}, "takes a function"),
    ],
    ids=["sequential", "layout", "plan"],
)
def test_bad_arguments_are_refused(model, options, message):
    with pytest.raises(plait.Refusal, match=message):
        plait.check(model, **options)


def test_a_tiny_model_runs_its_recurrent_layers_in_short_chunks_and_other_models_do_not():
    small, ids = make_tiny_model(tiny("qwen3_next", num_hidden_layers=4, num_experts=4)), torch.arange(3, 24)[None]

    def run():
        with FlopCounterMode(display=False) as counter:
            return small(input_ids=ids, use_cache=False).logits, counter.get_total_flops()

    logits, operations = run()
    with short_chunks(small):
        own_logits, fewer = run()
    torch.testing.assert_close(own_logits, logits, rtol=0, atol=1e-3)
    assert fewer < operations == run()[1]

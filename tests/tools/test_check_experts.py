"""`plait check` under expert parallel: what it keeps of a large layout, no false alarm, and planted faults."""

import json
import re

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import plait
from plait import Layout
from plait.distributed.comm import DistGroup
from plait.engine.expert_load import RouterBias
from plait.models.experts import find_experts
from plait.models.tiny import expert_overrides, shrink, tiny_expert_count
from plait.parallel import expert
from plait.tools.check.config import shrink_layout
from plait.tools.check.on_device.tiny_model import make_wide_tiny_model
from tests.support.mixtures import MIXTURES, tiny_mixture
from tests.support.models import tiny, tiny_config
from tests.support.runs import command
from tests.tools.test_check_faults import plant

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

EXPERT = Layout(data=2, expert=2, zero=3)
ALL_COMPARED = {"loss", "gradients", "norm", "update", "resume", "export"}


def saved(folder, **changes):
    tiny_config("mixtral", **changes).save_pretrained(folder)
    return folder


def on_meta(family, **changes):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **changes))


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (Layout(data=64, expert=64), [(8, 1, 8, 1, 1)]),
        (Layout(data=64, expert=8), [(8, 1, 4, 1, 1)]),
        (Layout(data=64, expert=2), [(8, 1, 2, 1, 1)]),
        (Layout(data=12, expert=3), [(6, 1, 3, 1, 1)]),
        (Layout(data=64, replicas=8, expert=8), [(8, 2, 4, 1, 1)]),
        (Layout(data=8, expert=8, tensor=4, pipeline=4), [(2, 1, 2, 2, 2)]),
        (Layout(data=64, replicas=2, expert=8, tensor=4, pipeline=4), [(4, 1, 2, 2, 2)]),
        (Layout(data=16, expert=8, tensor=4, tensor_mode="2d", pipeline=2), [(4, 1, 2, 4, 1), (2, 1, 2, 4, 2)]),
        (Layout(data=16, expert=8, tensor=8, tensor_mode="3d"), [(2, 1, 2, 8, 1), (4, 1, 2, 1, 1)]),
    ],
)
def test_a_large_layout_keeps_its_expert_ranks_and_the_data_ranks_beside_them(layout, expected):
    assert [(own.data, own.replicas, own.expert, own.tensor, own.pipeline) for own in shrink_layout(layout)] == expected


def test_each_rank_gets_an_expert_and_the_tiny_count_is_uneven_only_if_the_real_one_is():
    for experts in (2, 3, 7, 8, 60, 256):
        for ranks in range(2, min(experts, 70) + 1):
            for tiny_ranks in {2, min(3, ranks), min(8, ranks), ranks}:
                count = tiny_expert_count(experts, ranks, tiny_ranks)
                assert tiny_ranks <= count <= 8 + tiny_ranks
                assert (count % tiny_ranks == 0) == (experts % ranks == 0)


def test_an_odd_number_of_experts_suits_a_router_with_groups():
    small = shrink(on_meta("deepseek_v3", num_hidden_layers=4), sizes=expert_overrides(256, 12, 2))
    assert [experts.num_experts for experts in find_experts(small).values()] == [7]


@pytest.mark.parametrize(("ranks", "count"), [(1, 4), (2, 4), (8, 9), (20, 20), (60, 60)])
def test_on_the_device_each_of_the_real_ranks_gets_an_expert_whose_width_the_kernel_takes(ranks, count):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2}
    model = on_meta("qwen2_moe", vocab_size=300, **sizes)
    small = make_wide_tiny_model(model, [], 2, is_varlen=True, keeps_dropout=False, expert_ranks=ranks)
    assert small.shortfall is None
    assert small.model.config.num_experts == small.model.config.num_experts_per_tok == count
    assert small.model.config.moe_intermediate_size % 16 == 0


@pytest.mark.usefixtures("pooled_ranks")
def test_the_command_proves_uneven_experts_and_reports_them(tmp_path):
    words = f"model.name={saved(tmp_path, num_local_experts=61)}", "train.device=cpu", "layout.expert=2"
    done = command("check", *words, "--json")
    report = json.loads(done.stdout.splitlines()[-1])
    assert (done.exit_code, report["errors"].keys()) == (0, ALL_COMPARED), report
    assert 0 < report["worst_error"] < 1e-10
    assert "layout.expert=2" in report["remarks"][0]
    assert "7 experts on 2 ranks stand for 61 on 2." in report["remarks"][-1]


@pytest.mark.usefixtures("pooled_ranks")
def test_lora_on_spread_experts_is_held_against_peft(tmp_path):
    verdict = plait.check(saved(tmp_path), layout=EXPERT, lora={"rank": 2})
    assert verdict, verdict
    assert verdict.errors.keys() == ALL_COMPARED


@pytest.mark.parametrize("lora", [None, pytest.param({"rank": 2}, marks=pytest.mark.sweep)], ids=["whole", "lora"])
@pytest.mark.usefixtures("pooled_ranks")
def test_the_routers_bias_follows_the_counts_of_all_ranks(lora, tmp_path):
    tiny_config("glm4_moe", **MIXTURES["glm4_moe"]).save_pretrained(tmp_path)
    verdict = plait.check({"model.name": tmp_path, "model.moe_router_bias_update_rate": 1e-3}, layout=EXPERT, lora=lora)
    assert verdict, verdict
    assert verdict.errors.keys() == ALL_COMPARED - ({"export"} if lora else set())  # the bias needs a merged export


@pytest.mark.sweep
@pytest.mark.usefixtures("pooled_ranks")
def test_a_large_mixture_is_checked_on_a_smaller_layout(tmp_path):
    AutoConfig.for_model("deepseek_v3").save_pretrained(tmp_path)
    verdict = plait.check(tmp_path, layout=Layout(data=96, expert=24, tensor=2))
    assert verdict, verdict
    assert "layout.data=4" in verdict.remarks[0]
    assert "7 experts on 2 ranks stand for 256 on 24." in str(verdict)


@pytest.mark.usefixtures("pooled_ranks")
def test_the_real_expert_size_is_refused_although_the_reduced_one_would_fit(tmp_path):
    with pytest.raises(plait.Refusal, match="expert=16 is more than the 12 experts"):
        plait.check(saved(tmp_path, num_local_experts=12), layout=Layout(data=16, expert=16, tensor=2, pipeline=2))


# A plan's function runs on every rank, so these can break plait there. The probe's ranks are threads, and are spared.


def token_dropped_in_dispatch(plan):
    stock = DistGroup.all_to_all

    def all_to_all(self, rows, *sizes, **named):
        received = stock(self, rows, *sizes, **named)
        received[: self.rank] = 0
        return received

    plant(DistGroup, "all_to_all", all_to_all)


def change_gradients(change, name="down_proj"):
    stock = expert.run_experts

    def run_experts(experts, rows, groups):
        if isinstance(experts.dispatcher._group, DistGroup) and not hasattr(experts, "is_planted"):
            experts.is_planted = experts.get_parameter(name).register_hook(change)
        return stock(experts, rows, groups)

    plant(expert, "run_experts", run_experts)


def expert_gradients_averaged(plan):
    change_gradients(lambda gradient: gradient / 2)


def expert_gradients_summed_over_expert_ranks(plan):
    def summed(gradient):
        dist.all_reduce(total := gradient.contiguous().clone())
        return total

    change_gradients(summed)


def one_expert_gets_no_gradient(plan):
    change_gradients(lambda gradient: gradient.index_fill(0, torch.tensor([0] * dist.get_rank()).long(), 0))


FAULTS = {
    token_dropped_in_dispatch: r"^model.layers.0.mlp.experts, in forward: .* differs",
    expert_gradients_averaged: r"mlp.experts, in backward: the gradient of its down_proj is 0.5 times",
    expert_gradients_summed_over_expert_ranks: r"mlp.experts, in backward: the gradient of its down_proj is off",
    one_expert_gets_no_gradient: r"mlp.experts, in backward: .*down_proj is off .* at expert 2\.$",
}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
@pytest.mark.usefixtures("pooled_ranks")
def test_a_planted_fault_is_found_and_located(fault):
    verdict = plait.check(tiny("mixtral", num_local_experts=4), layout=EXPERT, plan=fault)
    assert re.search(FAULTS[fault], verdict.first_difference or ""), verdict


@pytest.mark.slow
@pytest.mark.usefixtures("pooled_ranks")
def test_a_fault_in_the_experts_adapters_is_found():
    def averaged(plan):
        change_gradients(lambda gradient: gradient / 2, "lora_B.down_proj")

    verdict = plait.check(tiny("mixtral"), layout=EXPERT, plan=averaged, lora={"rank": 2})
    assert re.search(r"experts.lora_B, in backward: .* 0.5 times", verdict.first_difference or ""), verdict


@pytest.mark.slow
@pytest.mark.usefixtures("pooled_ranks")
def test_a_bias_that_moves_on_one_rank_only_is_found():
    def stale(plan):
        if dist.get_rank():
            plant(RouterBias, "update", lambda self, load: None)

    verdict = plait.check(tiny_mixture("glm4_moe"), layout=EXPERT, plan=stale, moe_router_bias_update_rate=1e-3)
    assert "after the update, its e_score_correction_bias" in (verdict.first_difference or ""), verdict

"""Faults of many kinds, planted in a plan or in plait itself. A check must find each, and say where it begins."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import plait
from plait import Layout
from plait.cpu import gloo
from plait.engine.checkpoint.checkpointer import Checkpointer
from plait.engine.engine import Engine
from plait.engine.export import writers
from plait.engine.optim import master
from plait.parallel import fsdp, sharding
from plait.parallel.model import MicroBatchContext
from plait.parallel.tensor import layers
from tests.support.models import tiny
from tests.support.published import published_config

pytestmark = pytest.mark.usefixtures("pooled_ranks")

TENSOR, DATA, PIPELINE = Layout(data=1, tensor=2), Layout(data=2, zero=3), Layout(data=1, pipeline=2)


class Around(nn.Module):
    def __init__(self, inner, change):
        super().__init__()
        self.inner, self.change = inner, change

    def forward(self, *args, **kwargs):
        return self.change(self.inner(*args, **kwargs))


def split_mlp(plan, block):
    mlp = f"model.layers.{block}.mlp"
    plan[f"{mlp}.gate_proj"].split("weight", dim=0)
    plan[f"{mlp}.up_proj"].split("weight", dim=0)
    plan[f"{mlp}.down_proj"].split("weight", dim=1)
    return plan[mlp]


def no_sum_of_outputs(plan):
    split_mlp(plan, 1).sync("input", "backward")


def no_sum_of_input_gradients(plan):
    split_mlp(plan, 1).sync("output", "forward")


def sum_taken_twice(plan):
    split_mlp(plan, 2).sync("input", "backward").sync("output", "forward")
    plan["model.layers.2.mlp.down_proj"].sync("output", "forward")


def doubled_gradient(plan):
    plan["model.layers.1.input_layernorm"].sync("weight", "backward")


def wrong_qkv_order(plan):
    plan["transformer.h.1.attn.c_attn"].split("weight", dim=1, heads=6)
    plan["transformer.h.1.attn.c_proj"].split("weight", dim=0, heads=6)
    plan["transformer.h.1.attn"].sync("input", "backward").sync("output", "forward")


def gate_and_up_as_one(plan):
    plan["model.layers.0.mlp.gate_up_proj"].split("weight", dim=0)
    plan["model.layers.0.mlp.down_proj"].split("weight", dim=1)
    plan["model.layers.0.mlp"].sync("input", "backward").sync("output", "forward")


def unreduced_norm_weight(plan):
    attention = "model.layers.1.self_attn"
    for name, heads in {"q_proj": 6, "k_proj": 2, "v_proj": 2}.items():
        plan[f"{attention}.{name}"].split("weight", dim=0, heads=heads, queries=6).sync("input", "backward")
    plan[f"{attention}.o_proj"].split("weight", dim=1, heads=6).sync("output", "forward")
    plan[f"{attention}.q_norm"].sync("weight", "backward")


def replacement_slightly_off(plan):
    plan["model.layers.2.mlp"].replace(lambda old: Around(old, lambda values: values * (1 + 1e-6)))


def replacement_with_a_wrong_backward(plan):
    plan["model.layers.1.mlp.act_fn"].replace(lambda old: Around(old, lambda values: (values + values.detach()) / 2))


def replacement_that_crashes(plan):
    plan["model.layers.1.mlp"].replace(lambda old: Around(old, lambda values: values.view(1000, -1)))


# A plan's function runs on every rank, so these can break plait there. The pool undoes that after the check.


def plant(owner, name, faulty):
    assert hasattr(owner, name), f"{name} has been renamed, so nothing would be planted"
    setattr(owner, name, faulty)


def bias_added_on_every_rank(plan):
    split_mlp(plan, 1).sync("input", "backward").sync("output", "forward")
    plant(layers, "scale_parameters", lambda module, factors: None)


def lost_tie(plan):
    plant(sharding.ReplicaSync, "reduce_grads", lambda self: None)


def gradients_averaged_over_ranks(plan):
    stock = fsdp._set_collectives
    plant(fsdp, "_set_collectives", lambda unit, on_cpu: (stock(unit, on_cpu), unit.set_gradient_divide_factor(2.0)))


def term_lost_in_a_large_reduction(plan):
    plant(gloo, "_add", lambda totals, terms: None)


def gradient_lost_between_stages(plan):
    stock = MicroBatchContext.input_grads
    plant(MicroBatchContext, "input_grads", lambda self: [None if grad is None else 0 * grad for grad in stock(self)])


def replicas_counted_twice_in_the_norm(plan):
    stock = master.MasterOptimizer._master_shard

    def master_shard(self, spec, regions, rank):
        return replace(stock(self, spec, regions, rank), counted=regions)

    plant(master.MasterOptimizer, "_master_shard", master_shard)


def update_that_misses_a_shard(plan):
    stock = master._make_optimizer

    def make(factory, named):
        is_missed = torch.distributed.get_rank() == 1
        return stock(factory, [pair for pair in named if not (is_missed and pair[0] == "model.norm.weight")])

    plant(master, "_make_optimizer", make)


def moments_lost_in_a_resume(plan):
    stock = Engine.load

    def load(self, path):
        stock(self, path)
        self.optimizer.state.clear()

    plant(Engine, "load", load)


def weights_not_loaded(plan):
    plant(Checkpointer, "load", lambda self, path: None)


# Each has its family and layout, and the module, the direction and the words that the verdict must give.
FAULTS = {
    no_sum_of_outputs: ("llama", TENSOR, "model.layers.1.mlp", "forward", "no sync adds them up"),
    no_sum_of_input_gradients: ("llama", TENSOR, "model.layers.1.mlp", "backward", "no sync adds them up"),
    sum_taken_twice: ("mistral", TENSOR, "model.layers.2.mlp", "forward", "its output differs"),
    doubled_gradient: ("llama", TENSOR, "model.layers.1.input_layernorm", "backward", "is 2 times"),
    wrong_qkv_order: ("gpt2", TENSOR, "transformer.h.1.attn", "forward", "c_proj differs"),
    gate_and_up_as_one: ("phi3", TENSOR, "model.layers.0.mlp", "forward", "differs"),
    unreduced_norm_weight: ("qwen3", TENSOR, "model.layers.1.self_attn.k_norm", "backward", "its weight"),
    bias_added_on_every_rank: ("llama", TENSOR, "model.layers.1.mlp.down_proj", "forward", "its output differs"),
    replacement_slightly_off: ("llama", DATA, "model.layers.2.mlp", "forward", "its input agrees"),
    replacement_with_a_wrong_backward: ("llama", PIPELINE, "model.layers.1.mlp.act_fn", "backward", "gradient"),
    replacement_that_crashes: ("llama", DATA, "model.layers.1.mlp", "forward", "RuntimeError"),
    lost_tie: ("llama", PIPELINE, "model.embed_tokens", "backward", "tied to lm_head.weight"),
    gradients_averaged_over_ranks: ("mistral", DATA, "lm_head", "backward", "is 0.5 times"),
    term_lost_in_a_large_reduction: ("llama", replace(DATA, zero=1), ..., "backward", "sent as large ones"),
    gradient_lost_between_stages: ("mistral", PIPELINE, "model", "backward", "reaches model.layers.0"),
    replicas_counted_twice_in_the_norm: ("llama", TENSOR, None, None, "their norm is"),
    update_that_misses_a_shard: ("llama", DATA, "model.norm", None, "after the update"),
    moments_lost_in_a_resume: ("llama", DATA, ..., None, "after the next update"),
    weights_not_loaded: ("llama", DATA, ..., None, "after a save and a load"),
}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_planted_fault_is_found_and_located(fault):
    family, layout, module, direction, words = FAULTS[fault]
    verdict = plait.check(tiny(family), layout=layout, plan=fault)
    assert not verdict
    assert words in verdict.first_difference
    assert verdict.direction == direction, verdict
    assert verdict.module == module or (module is ... and verdict.module), verdict


def plant_in_written_tensors(change):
    stock = writers.ModelWriter._write
    plant(writers.ModelWriter, "_write", lambda self, stored: stock(self, change(stored)))


def tower_left_out(plan):
    plant_in_written_tensors(lambda stored: {key: own for key, own in stored.items() if "vision_tower" not in key})


def tower_rounded(plan):
    plant_in_written_tensors(
        lambda stored: {key: own.half().float() if "vision_tower" in key else own for key, own in stored.items()}
    )


def adapter_with_keys_that_peft_ignores(plan):
    plant(writers, "KEY_PREFIX", "base_model.model.other.")


@pytest.mark.parametrize(
    ("fault", "lora", "words"),
    [
        (tower_left_out, None, "the export lacks vision_tower"),
        pytest.param(tower_rounded, None, "its untrained weight has changed", marks=pytest.mark.slow),
        (adapter_with_keys_that_peft_ignores, {"rank": 2}, "in peft, the exported adapter gives a loss of"),
    ],
    ids=["tower left out", "tower rounded", "adapter"],
)
def test_a_fault_in_a_wrappers_export_is_found(fault, lora, words, tmp_path):
    published_config("mistral3").save_pretrained(tmp_path)
    verdict = plait.check(tmp_path, layout=Layout(data=1), plan=fault, lora=lora)
    assert words in verdict.first_difference
    assert verdict.errors["gradients"] < 1e-10 < verdict.errors["export"]

"""`plait check` under context parallel, tiles and activation offload, and faults of the kinds that peers have had."""

from dataclasses import replace
from itertools import product

import pytest

import plait
from plait import Layout
from plait.distributed.comm import DistGroup, with_adjoint
from plait.engine.engine import Engine
from plait.kernels.uploads import Indices
from plait.parallel import activation_offload, fsdp, output, tiling
from plait.parallel.context import gathered_kv, shard, ulysses
from plait.parallel.context.zigzag import Zigzag
from plait.tools.check.config import shrink_layout
from tests.support.marks import slow_except
from tests.support.models import tiny, tiny_config
from tests.tools.test_check_faults import plant

pytestmark = pytest.mark.usefixtures("pooled_ranks", "logging_as_it_was")

CONTEXT = Layout(data=1, context=2, zero=3)
LEAN = replace(CONTEXT, recompute=1, recompute_attention=True, tile_tokens=4096, offload_activations=True)


def test_all_three_are_proven_and_the_report_says_how(tmp_path):
    tiny_config("mistral").save_pretrained(tmp_path)
    verdict = plait.check(tmp_path, layout=LEAN)
    assert verdict, verdict
    assert set(verdict.errors) == {"loss", "gradients", "norm", "update", "resume", "export"}
    assert "layout.offload_activations=true" in verdict.remarks[0]
    assert "layout.recompute_attention=true" in verdict.remarks[0]
    assert "both by Ulysses and with all-gathered keys and values" in str(verdict)
    assert "Tiles of 6 tokens stand for the run's of 4,096" in str(verdict)


@pytest.mark.slow
def test_offload_needs_recompute_which_a_plan_may_give():
    layout = Layout(data=1, recompute=0, offload_activations=True)
    with pytest.raises(plait.Refusal, match="no block is recomputed"):
        plait.check(tiny("llama"), layout=layout)
    assert plait.check(tiny("llama"), layout=layout, plan=recompute_a_block)


def recompute_a_block(plan):
    plan["model.layers.1"].recompute()


@pytest.mark.slow
def test_on_the_device_a_fault_of_one_algorithm_is_told_from_the_other(tmp_path):
    tiny_config("mistral").save_pretrained(tmp_path)
    options = {"layout": replace(LEAN, tile_tokens=2048), "on_device": True, "device": "cpu", "precision": "fp32"}
    verdict = plait.check(tmp_path, **options)
    assert verdict, verdict
    assert "stand for the run's of 2,048" in str(verdict)
    verdict = plait.check(tmp_path, **options, plan=window_lost_with_gathered_keys)
    assert verdict.first_difference.endswith("With Ulysses for attention all agrees.")


def test_a_large_layout_keeps_its_context_ranks_beside_every_other_axis():
    tensors = [{}, {"tensor": 8}, {"tensor": 16, "tensor_mode": "2d"}, {"tensor": 8, "tensor_mode": "3d"}]
    for context, expert, replicas, pipeline, tensor in product((2, 3, 64), (1, 2, 3, 12), (1, 2), (1, 4), tensors):
        layout = Layout(data=48, replicas=replicas, context=context, expert=expert, pipeline=pipeline, **tensor)
        found = shrink_layout(layout)
        assert max(own.ranks for own in found) <= 16, layout
        for axis in ("context", "expert", "tensor", "pipeline", "data_ranks"):
            assert max(getattr(own, axis) for own in found) >= min(2, getattr(layout, axis)), (axis, layout)
        assert layout.tensor == 1 or any(min(own.context, own.tensor) > 1 for own in found), layout
    assert shrink_layout(Layout(data=1, context=64)) == [Layout(data=1, context=8)]
    assert shrink_layout(Layout(data=1, context=64, expert=64)) == [Layout(data=4, context=2, expert=8)]


# The probe would find most of these first and gather the rows, so they spare its threads.


def is_real(zigzag):
    return isinstance(zigzag.group, DistGroup)


def plant_after_the_probe(owner, name, faulty):
    stock = Engine.step
    plant(Engine, "step", lambda *args: (plant(owner, name, faulty), stock(*args))[1])


def window_lost_with_gathered_keys(plan):
    stock = gathered_kv.attend

    def attend(zigzag, calls, *rest):
        lost = [(chunk, options._replace(window=None)) for chunk, options in calls]
        return stock(zigzag, lost if is_real(zigzag) else calls, *rest)

    plant(gathered_kv, "attend", attend)


def heads_in_the_wrong_order(plan):
    stock = ulysses.to_tokens
    plant(
        ulysses, "to_tokens", lambda own, heads, zigzag: stock(own.flip(2) if is_real(zigzag) else own, heads, zigzag)
    )


def target_lost_at_a_cut(plan):
    stock = shard._ContextActivations.select_tokens

    def select_tokens(self, states, indices):
        zigzag, on_host = self._shard.zigzag, indices.on_host.copy()
        if is_real(zigzag):  # no rank has a token at -1
            on_host[(on_host + 1) % zigzag.chunk_size == 0] = -1
        return stock(self, states, Indices(indices.on_device, on_host))

    plant(shard._ContextActivations, "select_tokens", select_tokens)


def gradients_averaged_over_context_ranks(plan):
    stock = fsdp._set_collectives
    plant(fsdp, "_set_collectives", lambda unit, on_cpu: (stock(unit, on_cpu), unit.set_gradient_divide_factor(2.0)))


def gradients_doubled(plan):
    stock = output.cross_entropy_sum

    def as_if_each_rank_had_all(head, states, targets, scale):
        return stock(head, states, targets, 2 * scale)

    plant_after_the_probe(output, "cross_entropy_sum", as_if_each_rank_had_all)


def other_ranks_gradients_lost_on_gathered_rows(plan):
    stock = Zigzag.all_gather

    def all_gather(self, own, dim):
        if not is_real(self):
            return stock(self, own, dim)
        return with_adjoint(own, lambda own: stock(self, own, dim), lambda grad: self.own(grad, dim))

    plant(Zigzag, "all_gather", all_gather)


def last_tile_without_gradient(plan):
    stock = tiling._Tiles.backward

    def backward(self, grad_output, *rest):
        grad_output = grad_output.clone()
        self._narrow(grad_output, self.spans[-1]).zero_()
        return stock(self, grad_output, *rest)

    plant_after_the_probe(tiling._Tiles, "backward", backward)


def activations_lost_on_the_host(plan):
    stock = activation_offload.ActivationOffload.fetch
    plant(activation_offload.ActivationOffload, "fetch", lambda *args: [own * 1.001 for own in stock(*args)])


ATTENTION, GATHERED = "model.layers.0.self_attn", "transformer.h.1.attn.attention"
# Each has its family and layout, and the module, the direction and the words that the verdict must give.
FAULTS = {
    window_lost_with_gathered_keys: (
        "mistral",
        CONTEXT,
        ATTENTION,
        "forward",
        "o_proj differs. In this step attention ran with all-gathered",
    ),
    heads_in_the_wrong_order: ("llama", CONTEXT, ATTENTION, "forward", "with Ulysses"),
    target_lost_at_a_cut: ("llama", CONTEXT, "lm_head", "forward", "what it gives lm_head differs"),
    gradients_averaged_over_context_ranks: ("mistral", CONTEXT, "lm_head", "backward", "is 0.5 times"),
    gradients_doubled: ("mistral", CONTEXT, "lm_head", "backward", "the gradient that reaches lm_head differs"),
    other_ranks_gradients_lost_on_gathered_rows: ("gpt_neo", CONTEXT, GATHERED, "backward", "gradient"),
    last_tile_without_gradient: ("llama", LEAN, "model.norm", "backward", "its input's gradient differs"),
    activations_lost_on_the_host: ("llama", LEAN, "model.layers.1.mlp", "backward", "gradient"),
}


@pytest.mark.parametrize(
    "fault", slow_except(FAULTS, window_lost_with_gathered_keys, target_lost_at_a_cut), ids=lambda own: own.__name__
)
def test_a_planted_fault_is_found_and_located(fault):
    family, layout, module, direction, words = FAULTS[fault]
    verdict = plait.check(tiny(family), layout=layout, plan=fault)
    assert not verdict
    assert (verdict.module, verdict.direction) == (module, direction), verdict
    assert words in verdict.first_difference

"""Rows that begin alike compute those tokens once, and still have the numbers of the stock model."""

import copy
import re
from dataclasses import replace

import pytest
import torch

import plait
from plait import Layout, fast_paths
from plait.fast_paths import FastPath
from plait.kernels import flash
from plait.kernels.prefix_attention import PrefixKernel
from plait.parallel import compile as compiling
from tests.support.adapters import make_peft_model, measure_peft
from tests.support.attention import VARIANTS, tiny_variant
from tests.support.batches import grouped, padded_on_the_right
from tests.support.marks import layout_id, sweep_except
from tests.support.models import tiny, tiny_config
from tests.support.parity import assert_same, measure_engine, measure_reference, on_ranks, sgd

SHARED = FastPath.SHARED_PREFIXES
ON = Layout(share_prefixes=True)
BATCH = padded_on_the_right(grouped())
IN_FP64 = {"precision": "fp64", "device": "cpu"}


def measure_sharing(model, layout, batch=BATCH, *args, **options):
    with fast_paths.recording() as record:
        measured = measure_engine(model, replace(layout, share_prefixes=True), batch, *args, **IN_FP64 | options)
    assert SHARED in record.ran, record.skipped[SHARED]
    return measured


def tokens_computed(engine, call):
    counts = []
    embedding = engine._model.root.model.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, args, output: counts.append(args[0].numel())):
        call()
    return sum(counts)


def own_loss(out, rows):
    """It reads states and logits inside the prompts too, with another weight for each row."""
    everywhere = (out.heads["value"][..., 0].square() + out.logits.sin().mean(-1)) * rows["attention_mask"]
    by_row = everywhere.sum(1) - out.logprobs.sum(1) - 0.3 * out.entropy.sum(1)
    return plait.Loss((by_row * rows["attention_mask"].sum(1)).sum(), out.mask.sum())


@pytest.mark.parametrize("variant", sweep_except(VARIANTS, "sinks", "chunks"))
def test_each_variant_of_attention(variant):
    model = tiny_variant(variant, torch.float64, **{"attn_temperature_tuning": False} if variant == "chunks" else {})
    assert_same(measure_sharing(model, Layout(), grouped()), measure_reference(model, BATCH), 1e-10)


LAYOUTS = [
    Layout(data=2, zero=3, recompute=1, micro_batch_tokens=25),
    Layout(data=1, tensor=2, sequence_parallel=True, pipeline=2, recompute=0.5, micro_batch_tokens=40),
    Layout(data=2, zero=1, expert=2),
    Layout(data=3, zero=0, tile_tokens=5),
    Layout(data=2, zero=2, pipeline=2, pipeline_schedule="zero-bubble", micro_batch_tokens=30),
    Layout(data=2, tensor=2, recompute=1, offload_activations=True),
]


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(own, marks=[(), pytest.mark.slow, pytest.mark.slow, *[pytest.mark.sweep] * 3][number])
        for number, own in enumerate(LAYOUTS)
    ],
    ids=layout_id,
)
def test_each_axis_with_a_loss_that_reads_everything(layout):
    model = tiny("mixtral" if layout.expert > 1 else "llama", torch.float64, num_hidden_layers=2)
    heads = {"value": torch.nn.Linear(24, 1, dtype=torch.float64)}
    measured = on_ranks(layout.ranks, lambda: measure_sharing(model, layout, BATCH, own_loss, heads=heads))
    assert_same(measured, measure_reference(model, BATCH, own_loss, heads), 1e-10)


def test_lora_has_the_gradients_of_peft(tmp_path):
    model = tiny("gpt2", torch.float64, num_hidden_layers=2)
    expected = measure_peft(make_peft_model(copy.deepcopy(model), tmp_path), BATCH)
    assert_same(measure_sharing(model, Layout(recompute=1), lora={"adapter": tmp_path}), expected, 1e-10)


def test_a_mixture_counts_a_shared_token_for_each_of_its_rows():
    model = tiny("mixtral", torch.float64, num_hidden_layers=1, output_router_logits=True, router_aux_loss_coef=0.5)
    engines = [plait.Engine(model, layout=layout, optimizer=sgd, **IN_FP64) for layout in (ON, Layout())]
    with fast_paths.recording() as record:
        shared, plain = (engine.step(BATCH) for engine in engines)
    assert SHARED in record.ran
    assert shared.expert_imbalance == plain.expert_imbalance > 1
    assert shared.metrics == pytest.approx(plain.metrics, rel=1e-10) and plain.metrics["balancing_loss"] > 0
    torch.testing.assert_close(*(engine.full_state_dict() for engine in engines), rtol=0, atol=1e-10)


@pytest.mark.parametrize(("has_dropout", "lora"), [(False, None), (True, None), (True, {"dropout": 0.1})])
def test_a_prompt_is_computed_once_unless_dropout_is_on(has_dropout, lora):
    """Each row keeps its prompt's last token. The counts that a user sees are those of whole rows."""
    model, batch = (
        tiny("llama", num_hidden_layers=1, attention_dropout=0.0 if lora else 0.1),
        grouped([(20, (3, 4, 5))]),
    )
    engine, results = plait.Engine(model, layout=ON, optimizer=sgd, dropout=has_dropout, lora=lora), []
    assert tokens_computed(engine, lambda: engine.score(batch, lambda out, rows: out.logprobs)) == 72 - 2 * 19
    assert tokens_computed(engine, lambda: results.append(engine.step(batch))) == (72 if has_dropout else 72 - 2 * 19)
    assert (results[0].tokens, results[0].count) == (72, 12)


@pytest.mark.parametrize(
    ("family", "changes", "layout", "reason"),
    [
        ("llama4_text", VARIANTS["chunks"][1] | {"no_rope_layers": [1, 0], "floor_scale": 4}, {}, "packed|changes"),
        pytest.param("bloom", {}, {}, "varlen attention", marks=pytest.mark.sweep),
        pytest.param("lfm2", {"layer_types": ["conv", "full_attention"]}, {}, "recurrent", marks=pytest.mark.slow),
        pytest.param("llama", {}, {"context": 2}, "context axis", marks=pytest.mark.slow),
        pytest.param("llama", {}, {"tensor": 4, "tensor_mode": "2d"}, "tensor_mode=2d", marks=pytest.mark.sweep),
    ],
    ids=["scales by place", "own attention", "recurrent", "context", "2d"],
)
def test_where_it_cannot_work_it_is_off_with_a_reason(family, changes, layout, reason):
    model, layout = tiny(family, torch.float64, num_hidden_layers=2, **changes), replace(ON, **layout)

    def measure():
        with fast_paths.recording() as record:
            return measure_engine(model, layout, BATCH, **IN_FP64), record

    measured, record = on_ranks(layout.ranks, measure)
    assert SHARED not in record.ran and re.search(reason, record.skipped[SHARED])
    assert_same(measured, measure_reference(model, BATCH), 1e-10)


def test_the_probe_finds_a_model_that_reads_a_neighbour_outside_attention():
    """A shift that starts anew at position 0 allows packing, but would read the end of another row's completion."""

    class Shifted(torch.nn.Module):
        def __init__(self, attention):
            super().__init__()
            self.inner = attention

        def forward(self, hidden_states, position_ids, **others):
            before = hidden_states.roll(1, dims=1) * (position_ids > 0)[..., None]
            return self.inner(hidden_states + before, position_ids=position_ids, **others)

    def edit(plan):
        plan["*.self_attn"].replace(Shifted)

    with fast_paths.recording() as record:
        plait.Engine(tiny("llama", num_hidden_layers=1), layout=ON, plan=edit)
    assert FastPath.PACKING in record.ran
    assert record.skipped[SHARED] == "with them the loss changes"


@pytest.mark.slow
def test_one_graph_serves_all_numbers_and_lengths_of_prefixes(monkeypatch):
    graphs, compile_with = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    monkeypatch.setattr(flash, "DEVICES", ("cpu",))
    monkeypatch.setattr(torch, "compile", lambda forward, **_: compile_with(forward, fullgraph=True, backend=backend))
    monkeypatch.setattr(compiling, "reason_not_to_compile", lambda *_: None)
    monkeypatch.setattr(compiling, "_MIN_TOKENS", 2)
    model, layout = tiny("mistral", head_dim=8), Layout(micro_batch_tokens=40, recompute=0.5)
    measured = measure_sharing(model, layout, precision="fp16")
    assert_same(measured, measure_reference(model, BATCH), 5e-3)
    assert ["plait.attend" in graph for graph in graphs] == [True], measured.warnings


@pytest.mark.slow
def test_the_check_of_a_recipe_with_pairs_shares_prefixes(tmp_path):
    tiny_config("mistral").save_pretrained(tmp_path)
    verdict = plait.check({"model.name": tmp_path, "train.objective": "dpo", "layout.data": 1})
    assert verdict and "Rows that begin alike compute their prefix once." in verdict.remarks, verdict


def halve_the_keys_gradient(plan):
    """A plan's function runs on the check's ranks, which end with it. The fault spares the probe."""
    backward = PrefixKernel.backward

    def wrong(self, grad_output, *others):
        grads = backward(self, grad_output, *others)
        is_in_engine = FastPath.SHARED_PREFIXES in fast_paths.state.record.ran
        return [grads[0], grads[1] * (1 - is_in_engine / 2), grads[2]]

    fast_paths.state.record.ran.clear()
    PrefixKernel.backward = wrong


@pytest.mark.sweep
def test_the_check_finds_a_fault_in_shared_prefixes():
    verdict = plait.check(tiny("llama"), layout=replace(ON, data=1), plan=halve_the_keys_gradient)
    assert not verdict and verdict.direction == "backward", verdict

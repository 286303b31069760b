"""Optimizers that aren't elementwise give one process's weights on every layout, and resume on any other."""

import copy
import time
from collections import Counter
from unittest import mock

import bitsandbytes
import pytest
import torch
from torch import nn

import plait
from examples.fused_tensor_parallel import edit as fused_plan
from plait import Layout
from plait.distributed.sync import all_gather_call
from plait.engine.optim import sharded_muon, trial
from plait.engine.optim.adamw8bit import ShardedAdamW8bit
from plait.engine.optim.muon import newton_schulz
from plait.engine.optim.trial import Needs, needs_of
from plait.models.param_roles import parameter_roles
from plait.parallel import owners
from tests.support.batches import ragged
from tests.support.mixtures import tiny_mixture
from tests.support.models import tiny
from tests.support.optimizers import (
    CountingLars,
    WrappingSGD,
    adafactor,
    adamw8bit,
    assign_roles,
    muon,
    torch_adafactor,
    train_alone,
    train_resuming,
)
from tests.support.parity import ADAMW, assert_bit_equal, assert_replicas_are_bit_equal, assert_same_weights, on_ranks

BATCHES = [ragged(seed=seed) for seed in range(3)]
FACTORIES = [muon, adafactor, adamw8bit]
slow, sweep = pytest.mark.slow, pytest.mark.sweep


def small_buckets():
    return mock.patch.object(owners, "BUCKET_BYTES", 20_000)


def assert_trains_as_alone(model, factory, layouts, folder, **options):
    batches = BATCHES[: len(layouts)]

    def train():
        with small_buckets():
            engine = train_resuming(model, factory, layouts, batches, folder, device="cpu", **options)
        assert_replicas_are_bit_equal(engine)
        return engine.full_state_dict()

    assert_same_weights(on_ranks(layouts[0].ranks, train), train_alone(model, factory, batches))


@pytest.mark.parametrize("factory", [*FACTORIES, pytest.param(CountingLars, marks=slow)])
def test_a_state_goes_from_zero3_to_tensor_parallel(factory, tmp_path):
    model = tiny("llama", torch.float64, num_hidden_layers=1)
    assert_trains_as_alone(model, factory, [Layout(data=2, zero=3), Layout(tensor=2)], tmp_path)


LAYOUTS = {
    "all axes": ("llama", [Layout(data=2, zero=3, tensor=2, pipeline=2), Layout(data=4, replicas=2, tensor=2)]),
    "replicas": ("gpt2", [Layout(data=2, zero=0), Layout(data=2, zero=1, offload="optimizer"), Layout(pipeline=2)]),
    "grids": ("gpt2", [Layout(data=2, tensor=4, tensor_mode="2d"), Layout(tensor=8, tensor_mode="3d")]),
    "shared heads": ("llama", [Layout(tensor=4), Layout(data=2, zero=0, tensor=2), Layout(data=4, zero=2)]),
    "context": (
        "mixtral",
        [Layout(context=4, expert=2), Layout(data=2, context=2, zero=0), Layout(context=2, tensor=2)],
    ),
    "experts": (
        "mixtral",
        [Layout(data=2, expert=2, tensor=2), Layout(data=4, zero=3), Layout(data=4, expert=2, zero=0)],
    ),
}


@pytest.mark.parametrize("factory", [*FACTORIES, torch_adafactor, CountingLars])
@pytest.mark.parametrize("case", LAYOUTS)
@sweep
def test_every_layout(case, factory, tmp_path):
    family, layouts = LAYOUTS[case]
    assert_trains_as_alone(tiny(family, torch.float64), factory, layouts, tmp_path)


@sweep
@pytest.mark.parametrize("factory", FACTORIES)
def test_fused_projections(factory, tmp_path):
    layouts = [Layout(data=2, tensor=2, zero=3), Layout(data=4)]
    assert_trains_as_alone(tiny("gpt_neo", torch.float64), factory, layouts, tmp_path, plan=fused_plan)


@sweep
@pytest.mark.parametrize("factory", FACTORIES)
def test_fp16_skips_an_overflow_and_resumes_bit_for_bit(factory, tmp_path):
    model = tiny("llama", num_hidden_layers=1)

    def train():
        engines = [
            plait.Engine(model, layout=Layout(data=2), optimizer=factory, precision="fp16", device="cpu") for _ in "ab"
        ]
        assert engines[0].step(BATCHES[0], lambda out, rows: plait.Loss(1e30 * out.logprobs.sum(), 1)).skipped
        assert not engines[0].optimizer.state
        engines[0]._optimizer.loss_scale.value = 64.0
        assert not engines[0].step(BATCHES[0]).skipped
        engines[0].save(tmp_path)
        engines[1].load(tmp_path)
        assert not any(engine.step(BATCHES[1]).skipped for engine in engines)
        return [engine.full_state_dict() for engine in engines]

    assert_bit_equal(*on_ranks(2, train))


@slow
@pytest.mark.parametrize("factory", FACTORIES)
def test_experts_and_tied_stages(factory, tmp_path):
    model = tiny("mixtral", torch.float64, num_hidden_layers=2, tie_word_embeddings=True)
    layouts = [Layout(data=2, expert=2, pipeline=2), Layout(data=4, replicas=2, zero=3)]
    assert_trains_as_alone(model, factory, layouts, tmp_path)


@slow
@pytest.mark.parametrize("factory", FACTORIES)
def test_adapters_with_a_head_that_only_one_step_uses(factory):
    model, head = tiny("mixtral", torch.float64, num_hidden_layers=1), nn.Linear(24, 20).double()
    options = {"lora": {"rank": 16}, "heads": {"value": head}, "precision": "fp64", "device": "cpu"}

    def train(layout):
        engine = plait.Engine(model, layout=layout, optimizer=factory, **options)
        engine.step(BATCHES[0], lambda out, rows: plait.Loss(out.heads["value"][out.mask].sum(), out.mask.sum()))
        used = engine.full_state_dict()["heads.value.weight"]
        engine.step(BATCHES[1])
        weights = engine.full_state_dict()
        assert torch.equal(used, weights["heads.value.weight"])
        return weights

    torch.testing.assert_close(on_ranks(2, train, Layout(data=2, expert=2)), train(Layout()), rtol=0, atol=1e-10)


def in_bf16(ns_steps):
    for parameter, steps in ns_steps.items():
        parameter.grad.copy_(newton_schulz(parameter.grad.bfloat16(), steps))


def test_muon_is_torchs_muon_and_adamw():
    torch.manual_seed(0)
    shapes = {"wide": (6, 10), "tall": (10, 6), "stack": (3, 8, 5), "embedding": (9, 6), "bias": (6,)}
    ours = {name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
    ours["stack"].role, ours["embedding"].role = "matrix", "embedding"
    starts = {name: value.detach().clone() for name, value in ours.items()}
    theirs = {name: [*map(nn.Parameter, own if own.ndim == 3 else [own])] for name, own in starts.items()}
    matrices, others = theirs["wide"] + theirs["tall"] + theirs["stack"], theirs["embedding"] + theirs["bias"]
    optimizers = [
        plait.Muon(ours.items(), lr=0.1),
        torch.optim.Muon(matrices, lr=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=0.1, weight_decay=0.1),
    ]
    optimizers[0].orthogonalize_grads = in_bf16
    for _ in range(3):
        for name, value in ours.items():
            value.grad = torch.randn_like(value)
            for other, grad in zip(theirs[name], value.grad.view(-1, *theirs[name][0].shape), strict=True):
                other.grad = grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    expected = {name: torch.stack(own).view(shapes[name]) for name, own in theirs.items()}
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-6)


def test_stock_muon_on_shards_and_ours_in_bf16_move_the_matrices_alike():
    model = tiny("gpt2", n_layer=1)

    def stock(named):
        matrices = [(name, value) for name, value in named if value.role == "matrix"]
        return torch.optim.Muon(matrices, lr=ADAMW["lr"], adjust_lr_fn="match_rms_adamw")

    def train(factory):
        engine = plait.Engine(model, layout=Layout(data=2, zero=3), optimizer=factory, precision="bf16", device="cpu")
        engine.step(BATCHES[0])
        return {name: own for name, own in engine.full_state_dict().items() if ".c_" in name and own.ndim == 2}

    theirs, ours = on_ranks(2, lambda: (train(stock), train(muon)))
    assert len(ours) == 4
    assert not any(torch.equal(own, model.get_parameter(name)) for name, own in ours.items())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-7)


def test_replicas_share_muons_work():
    model = tiny("mixtral", num_hidden_layers=2)

    def count():
        engine = plait.Engine(model, layout=Layout(data=2, zero=0), optimizer=muon, device="cpu")
        with mock.patch.object(sharded_muon, "newton_schulz", wraps=sharded_muon.newton_schulz) as iterated:
            engine.step(BATCHES[0])
        return all_gather_call("count", lambda: sum(call.args[0].numel() for call in iterated.call_args_list))

    counts, roles = on_ranks(2, count), parameter_roles(model)
    assert sum(counts) == sum(own.numel() for name, own in model.named_parameters() if roles[name] == "matrix")
    assert max(counts) < 1.1 * min(counts)


def test_8_bit_adamw_is_the_librarys_with_embeddings_in_32_bits():
    ours = tiny("gpt2", n_layer=1, vocab_size=200, n_embd=48)
    theirs = copy.deepcopy(ours)
    assign_roles(ours)
    embeddings, others = (list(theirs.parameters())[part] for part in (slice(2), slice(2, None)))
    optimizer = ShardedAdamW8bit(ours.parameters())
    optimizers = [optimizer, bitsandbytes.optim.AdamW8bit(others), bitsandbytes.optim.AdamW32bit(embeddings)]
    for _ in range(2):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = other.grad = torch.randn_like(one)
        for each in optimizers:
            each.step()
    assert_bit_equal(ours.state_dict(), theirs.state_dict())
    assert Counter(state["state1"].dtype for state in optimizer.state.values())[torch.uint8] == 3


def test_shards_of_whole_blocks_step_in_place_and_resume_in_one_process(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 112}
    model = tiny("mistral", torch.float64, num_hidden_layers=1, **sizes)

    def begin():
        engine = train_resuming(model, adamw8bit, [Layout(data=2)], BATCHES[:1], None, device="cpu")
        assert all(rows.region.size == (32,) for rows in engine._optimizer._owned.own.values())
        engine.save(tmp_path)

    on_ranks(2, begin)
    engine = plait.Engine(model, optimizer=adamw8bit, clip=0.5, precision="fp64", device="cpu")
    engine.load(tmp_path)
    engine.step(BATCHES[1])
    assert_same_weights(engine.full_state_dict(), train_alone(model, adamw8bit, BATCHES[:2]))


def test_an_owner_keeps_no_weights_and_its_failure_reaches_all_ranks():
    def fail(*_):
        raise torch.OutOfMemoryError("planted")

    def run():
        engine = plait.Engine(tiny(n_layer=1), layout=Layout(data=2), optimizer=torch_adafactor, device="cpu")
        engine.step(BATCHES[0])
        owned = engine.optimizer.param_groups[0]["params"]
        assert all(own.untyped_storage().nbytes() == 4 and own.grad is None for own in owned)
        if engine.rank == 1:
            engine.optimizer.register_step_pre_hook(fail)
        with pytest.raises(torch.OutOfMemoryError, match="planted"):
            engine.step(BATCHES[1])

    on_ranks(2, run)


def test_roles():
    roles = parameter_roles(tiny_mixture("gpt_oss"))
    matrices = {name.split(".", 4)[-1] for name, role in roles.items() if role == "matrix"}
    projections = {f"{letter}_proj.weight" for letter in "qkvo"}
    assert matrices == projections | {"router.weight", "experts.gate_up_proj", "experts.down_proj"}
    assert (roles["model.embed_tokens.weight"], roles["lm_head.weight"]) == ("embedding", "head")
    layers = nn.Sequential(nn.Conv1d(2, 2, 2), nn.Linear(2, 2), nn.LayerNorm((2, 2)), nn.Linear(2, 2), nn.ReLU())
    assert [parameter_roles(layers)[f"{at}.weight"] for at in range(4)] == ["other", "matrix", "other", "head"]


class Rule(torch.optim.Optimizer):
    """Subtracts `update(gradient, all gradients, group)`."""

    def __init__(self, named, update):
        super().__init__(named, {"lr": 1e-6})
        self.update = update

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        used = [parameter for parameter in group["params"] if parameter.grad is not None]
        for parameter in used:
            parameter -= group["lr"] * self.update(parameter.grad, [own.grad for own in used], group)


def by_global_norm(named):
    return Rule(named, lambda grad, grads, group: grad / torch.nn.utils.get_total_norm(grads))


def with_slow_statistic(grad, grads, group):
    """As in Prodigy, whose step size follows such a sum only after many steps."""
    group["sum"] = group.get("sum", 0.0) + 1e-12 * grad.abs().sum().item()
    return grad


def in_blocks(grad, *_):
    """Scales blocks that the halves of a large stand-in would keep intact."""
    if grad.numel() % 128:
        return grad
    return (grad.view(-1, 128) / grad.view(-1, 128).abs().amax(1, keepdim=True)).view_as(grad)


class Timed(torch.optim.AdamW):
    def step(self):
        began = time.perf_counter()
        super().step()
        self.seconds = time.perf_counter() - began


class Logging(torch.optim.AdamW):
    def step(self):
        self.norm = float(sum(own.grad.norm() for own in self.param_groups[0]["params"] if own.grad is not None))
        super().step()


class SlowlyAdapting(torch.optim.SGD):
    """Its step size follows an attribute, but only after many steps."""

    total = 0.0

    def step(self):
        grads = [own.grad for own in self.param_groups[0]["params"] if own.grad is not None]
        self.total += 1e-12 * float(sum(grad.norm() for grad in grads))
        for grad in grads:
            grad *= max(1.0, self.total)
        super().step()


class CountingByAttribute(CountingLars):
    calls = 0

    def step(self):
        self.calls += 1
        super().step()
        del self.state["calls"]


def stand_ins(*shapes):
    return [(str(at), nn.Parameter(torch.zeros(shape))) for at, shape in enumerate(shapes)]


@pytest.mark.parametrize("factory", [WrappingSGD, lambda named: Rule(named, in_blocks)])
def test_an_optimizer_that_quantizes_only_whole_blocks_gets_whole_tensors(factory):
    named = stand_ins((512, 512), (16,))
    assert needs_of(factory(named), factory, named, is_split=True) == Needs.TENSORS


@pytest.mark.parametrize(("factory", "named_in_warning"), [(Timed, []), (Logging, [True])])
def test_attributes_that_no_update_reads_are_allowed(factory, named_in_warning):
    named = stand_ins((8, 8), (16,))
    with mock.patch.object(trial.log, "warning") as warn:
        assert needs_of(factory(named), factory, named, is_split=True) == Needs.SHARDS
    assert ["Logging.norm" in call.args[1] for call in warn.call_args_list] == named_in_warning


def test_state_in_a_tensor_subclass_trains_but_is_not_saved(tmp_path):
    engine = plait.Engine(tiny(n_layer=1, n_embd=48), optimizer=WrappingSGD, device="cpu")
    assert engine.step(BATCHES[0]).loss > engine.step(BATCHES[0]).loss
    with pytest.raises(plait.Refusal, match=r"WrappingSGD keeps its state in .* Wrapped.*adamw8bit"):
        engine.save(tmp_path / "saved")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("factory", "needs"),
    [
        (lambda named: Rule(named, lambda grad, *_: grad.sign()), Needs.SHARDS),
        (lambda named: Rule(named, lambda grad, *_: grad / grad.norm(dim=-1, keepdim=True)), Needs.TENSORS),
        (adafactor, Needs.TENSORS),
        (bitsandbytes.optim.AdamW8bit, Needs.TENSORS),
        (bitsandbytes.optim.Lion32bit, Needs.SHARDS),
        (CountingLars, Needs.TENSORS_AT_ONCE),
        (CountingByAttribute, Needs.TENSORS_AT_ONCE),
        (SlowlyAdapting, None),
        (by_global_norm, None),
        (lambda named: Rule(named, with_slow_statistic), None),
    ],
)
def test_a_trial_finds_what_an_optimizer_needs(factory, needs):
    named = stand_ins((8, 4096), (4096, 8), (16,), (16,))
    if needs is not None:
        assert needs_of(factory(named), factory, named, is_split=True) == needs
        return
    for is_split in (False, True):
        with pytest.raises(plait.Refusal, match=r"needs all parameters in one place.*layout\.pipeline=1"):
            needs_of(factory(named), factory, named, is_split)


def test_state_across_parameters_runs_only_where_each_rank_has_them_all():
    model = tiny(n_layer=2)

    def run():
        plait.Engine(model, layout=Layout(data=2, zero=0), optimizer=by_global_norm, device="cpu").step(BATCHES[0])
        with pytest.raises(plait.Refusal, match="needs all parameters in one place"):
            plait.Engine(model, layout=Layout(pipeline=2), optimizer=by_global_norm, device="cpu")

    on_ranks(2, run)

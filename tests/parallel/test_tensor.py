"""Tensor and sequence parallel: uneven sizes, unusual models, dropout, loading and export."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

import plait
from plait import Layout
from plait.distributed.comm import ThreadGroup, run_on_threads
from plait.distributed.sync import all_gather_call
from plait.parallel.tensor.layers import all_reduce_statistics
from plait.plan.edits import Split
from plait.resolve.auto_layout import PRECISIONS
from tests.support.batches import ragged, rows_of
from tests.support.generation import GREEDY, new_tokens, prompts, reference_tokens
from tests.support.marks import slow_except, sweep_except, sweep_only
from tests.support.models import FAMILIES, MAIN_FAMILIES, tiny
from tests.support.parity import (
    GradientsAsWeights,
    adamw,
    assert_all_is_sharded,
    assert_bit_equal,
    assert_parity,
    assert_replicas_are_bit_equal,
    assert_same,
    assert_same_weights,
    measure_engine,
    measure_reference,
    on_ranks,
    train_reference,
)

ALONE = {2: Layout(tensor=2, recompute=0.5), 3: Layout(tensor=3, sequence_parallel=True), 4: Layout(tensor=4)}
WITH_DATA = {
    2: Layout(data=2, tensor=2, zero=3, sequence_parallel=True, recompute=1, micro_batch_tokens=32),
    3: Layout(data=2, tensor=3, zero=1),
    4: Layout(data=2, tensor=4, zero=2, sequence_parallel=True),
}


@pytest.mark.parametrize("tensor", sweep_except(ALONE, 3))
@pytest.mark.parametrize("family", slow_except(FAMILIES, *MAIN_FAMILIES, "phi3"))
def test_family_without_other_axes(family, tensor):
    assert_parity(tiny(family, torch.float64), [ALONE[tensor]], ragged())


@pytest.mark.parametrize("tensor", sweep_only(WITH_DATA))
def test_every_family_with_data_parallel(tensor):
    assert_parity([tiny(family) for family in FAMILIES], [WITH_DATA[tensor]], ragged())


def llama(heads, key_heads, **changes):
    return tiny(
        "llama",
        torch.float64,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        hidden_size=4 * heads,
        **changes,
    )


@pytest.mark.slow
def test_heads_that_four_ranks_cannot_share_evenly():
    fused = tiny("phi3", torch.float64, hidden_size=36, num_attention_heads=9, num_key_value_heads=3)
    too_few = llama(2, 1, intermediate_size=3)
    models = [llama(9, 3), llama(8, 2), llama(8, 1), llama(10, 2), fused, too_few]
    assert_parity(models, [Layout(tensor=4), Layout(data=2, tensor=2, zero=3)], ragged())


def test_twelve_heads_on_eight_ranks():
    assert_parity(tiny("gpt2", torch.float64, n_head=12), [Layout(tensor=8, sequence_parallel=True)], ragged((5, 2)))


def test_the_vocabulary_of_gpt2_on_three_ranks():
    batch = ragged((9, 4, 7), vocabulary=50257)
    batch["input_ids"][0, 3:9] = batch["labels"][0, 3:9] = torch.tensor([0, 16751, 16752, 33503, 33504, 50256])
    assert_parity(tiny("gpt2", torch.float64, vocab_size=50257), [Layout(tensor=3)], batch)


UNUSUAL_FAMILIES = {
    # It has attention sinks, and experts with interleaved parts and biases.
    "gpt_oss": {"sliding_window": 5, "head_dim": 4, "num_local_experts": 3, "num_experts_per_tok": 2},
    # It has a norm for each head.
    "cohere": {"use_qk_norm": True},
    # ALiBi's slopes come as an argument, and the residual is added inside attention.
    "bloom": {},
    # It has no module around the MLP.
    "opt": {"ffn_dim": 38, "word_embed_proj_dim": 24, "dropout": 0.0},
    # Its one key head is fused with the queries.
    "gpt_bigcode": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
}


@pytest.mark.parametrize("family", UNUSUAL_FAMILIES)
def test_family_with_per_head_tables_or_another_fused_order(family):
    model = tiny(family, torch.float64, **UNUSUAL_FAMILIES[family])
    assert_parity(model, [Layout(data=2, tensor=2, zero=3)], ragged((21,)))


def test_what_cannot_be_split_stays_whole_and_is_named():
    layouts = [Layout(tensor=2, sequence_parallel=True)]
    whole = r"model\.layers\.\*\.self_attn\. That costs.*Sequence parallel is off"
    assert_parity(tiny("diffllama", torch.float64), layouts, ragged(), whole=whole)  # it subtracts heads from others


@pytest.mark.slow
@pytest.mark.parametrize("counts", sweep_except([(6, 1), (2, 2), (4, 4)], (6, 1)))
def test_norms_that_span_all_heads(counts):
    heads, key_heads = counts
    model = tiny("olmo2", torch.float64, num_attention_heads=heads, num_key_value_heads=key_heads)
    assert_parity(model, [Layout(tensor=3, sequence_parallel=True)], ragged((9, 4)))


_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 5,
    "num_kv_shared_layers": 2,
    "head_dim": 4,
    "hidden_size_per_layer_input": 4,
    "vocab_size_per_layer_input": 97,
}
SHARED_KEYS = {
    # Its MLP keeps the features that lie some deviations above their mean.
    "gemma3n_text": _SHARED_KEYS | {"activation_sparsity_pattern": [0.7, 0.7, 0.0, 0.0], "laurel_rank": 5},
    "gemma4_text": _SHARED_KEYS | {"global_head_dim": 8, "num_key_value_heads": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", sweep_except(SHARED_KEYS, "gemma4_text"))
def test_keys_from_an_earlier_layer_and_per_layer_embeddings(family):
    model, batch = tiny(family, torch.float64, **SHARED_KEYS[family]), ragged((9, 4))

    def run():
        options = {"precision": "fp64", "device": "cpu"}
        engine = plait.Engine(model, layout=Layout(tensor=3, sequence_parallel=True), **options)
        rows = len(engine._model.modules["model.embed_tokens_per_layer"].weight)
        tokens = new_tokens(engine, prompts((7, 2)), **GREEDY)
        return measure_engine(model, Layout(tensor=3, sequence_parallel=True), batch, **options), tokens, rows

    measured, tokens, rows = on_ranks(3, run)
    assert_same(measured, measure_reference(model, batch), 1e-10)
    assert_all_is_sharded(
        measured.warnings, r"right: (\S+altup, )?\S+per_layer_input_gate, \S+per_layer_projection\. That.*ZeRO\.$"
    )
    assert tokens == reference_tokens(model, prompts((7, 2)), **GREEDY)
    assert rows == 97 // 3


class Standardize(torch.nn.Module):
    def forward(self, values):
        return (values - values.mean(-1, keepdim=True)) / (1 + torch.std(values, dim=-1, keepdim=True, unbiased=False))


def test_mean_and_deviation_span_the_ranks_even_where_all_features_are_equal():
    values, weights = torch.randn(2, 3, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    values[0] = 0
    partition, groups = Split("weight", 0).partition(7, 3), ThreadGroup.connected(3)

    def run(module, features):
        own = values[:, features].requires_grad_()
        output = module(own)
        return torch.stack([output, *torch.autograd.grad(output, own, weights[:, features])])

    def on_rank(rank):
        all_reduce_statistics(module := Standardize(), 1, partition, groups[rank])
        return run(module, partition.spans(rank)[0])

    torch.testing.assert_close(torch.cat(run_on_threads(groups, on_rank), -1), run(Standardize(), range(7)))


def test_sequence_parallel_with_a_router_outside_the_experts():
    experts = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 8}
    model = tiny("gemma4_text", torch.float64, head_dim=4, global_head_dim=8, hidden_size_per_layer_input=0, **experts)
    assert_parity(model, [Layout(tensor=2, sequence_parallel=True)], ragged((9, 4)))


def test_a_model_that_cannot_be_probed_stays_whole():
    model = tiny("llama", torch.float64)
    model.model.layers[1].mlp.act_fn = torch.nn.Softmax(-1)
    assert_parity(model, [Layout(tensor=2)], ragged(), whole="No split can be probed")


def test_a_row_as_long_as_the_position_table_under_sequence_parallel():
    models = [tiny(family, torch.float64) for family in ("gpt2", "gpt_neo")]
    assert_parity(models, [Layout(tensor=3, sequence_parallel=True, micro_batch_tokens=64)], ragged((64, 2, 61)))


@pytest.mark.parametrize("seed", range(20))
def test_each_rank_gets_the_key_heads_that_its_queries_use(seed):
    draw = random.Random(seed)
    key_heads, groups, ranks = draw.randint(1, 8), draw.randint(1, 7), draw.randint(1, 16)
    heads = key_heads * groups
    partition = Split("weight", 0, heads=(heads, key_heads), queries=heads).partition(heads + key_heads, ranks)
    served = []
    for rank in range(ranks):
        queries, keys = partition.spans(rank)
        repeated = [
            key - heads
            for key, times in zip(keys, partition.repeats(rank, key_heads), strict=True)
            for _ in range(times)
        ]
        assert [query // groups for query in queries] == [
            key for key in repeated for _ in range(len(queries) // len(repeated))
        ]
        served += [] if partition.is_padding_rank(rank) else queries
    assert served == list(range(heads))


def test_tensor_ranks_that_disagree_get_an_error_and_go_on():
    model = tiny("gpt2", torch.float64)

    def run():
        engine = plait.Engine(
            model, layout=Layout(tensor=2), optimizer=GradientsAsWeights, precision="fp64", device="cpu"
        )

        def logging_on_one(out, rows):
            return plait.Loss(
                -out.logprobs.sum(), out.mask.sum(), {"entropy": out.entropy.sum()} if engine.rank else {}
            )

        def failing_on_one(out, rows):
            return plait.Loss(1 / (1 - engine.rank) * out.logprobs.sum(), out.mask.sum())

        with pytest.raises(plait.Refusal, match="reads nothing more of `out` on one rank, and entropy"):
            engine.step(ragged(), logging_on_one)
        with pytest.raises(ZeroDivisionError):
            engine.step(ragged(), failing_on_one)
        with pytest.raises(plait.Refusal, match="on one rank and"):
            engine.step(ragged(), lambda out, rows: plait.Loss((1 + engine.rank) * out.logprobs.sum(), 1))
        with pytest.raises(plait.Refusal, match=r"engine\.data_rank"):
            engine.step(ragged(seed=engine.rank), local=True)
        return engine.step(ragged()).grad_norm

    assert on_ranks(2, run) == pytest.approx(measure_reference(model, ragged()).grad_norm, rel=1e-10)


def test_shared_key_heads_and_per_head_norms_stay_bit_equal_and_count_once_in_the_clipped_norm():
    model = tiny("qwen3", torch.float64, num_key_value_heads=3, attention_bias=True, tie_word_embeddings=True)
    batches = [ragged(seed=1), rows_of(ragged(seed=2), [3]), ragged(seed=3, left=True)]
    layouts = [Layout(data=2, tensor=2, zero=3, sequence_parallel=True), Layout(tensor=4, sequence_parallel=True)]

    def train(layout):
        engine = plait.Engine(model, layout=layout, optimizer=adamw, clip=0.1, precision="fp64", device="cpu")
        for batch in batches:
            engine.step(batch)
        assert assert_replicas_are_bit_equal(engine) > 20
        return engine.full_state_dict()

    expected = train_reference(model, batches, clip=0.1)
    for weights in on_ranks(4, lambda: [train(layout) for layout in layouts]):
        assert_same_weights(weights, expected)


@pytest.mark.slow
def test_weights_load_draw_and_export_as_in_one_process(tmp_path):
    def weights(folder, layout, **options):
        engine = plait.Engine(folder, layout=layout, device="cpu", **options)
        if not options:
            engine.export(folder / "export")
        return engine.full_state_dict()

    def all_ways(layout):
        ways = ({"pretrained": False}, {"config": {"vocab_size": 100}}, {})
        return [weights(tmp_path / family, layout, **options) for family in families for options in ways]

    families = ("gpt2", "mixtral")
    for family in families:
        tiny(family).save_pretrained(tmp_path / family)
    alone = all_ways(Layout())
    for split, expected in zip(on_ranks(4, all_ways, Layout(data=2, tensor=2, zero=3)), alone, strict=True):
        assert_bit_equal(split, expected)
    for family in families:
        exported = AutoModelForCausalLM.from_pretrained(tmp_path / family / "export")
        assert_bit_equal(exported.state_dict(), tiny(family).state_dict())


def test_each_rank_holds_about_its_share():
    model = tiny("llama", hidden_size=192, intermediate_size=512, num_key_value_heads=3, vocab_size=1001)

    def held():
        engine = plait.Engine(model, layout=Layout(tensor=3), device="cpu")
        return all_gather_call(
            "held", lambda: sum(each.untyped_storage().nbytes() for each in engine._model.root.parameters())
        )

    assert max(on_ranks(3, held)) < 1.02 * 4 * model.num_parameters() / 3


@pytest.mark.slow
@pytest.mark.parametrize("precision", sweep_except(["bf16", "fp16"], "bf16"))
def test_half_precisions_follow_the_reference_gradients(precision):
    models = [tiny(family) for family in ("gpt2", "llama")]
    layouts = [Layout(tensor=4), Layout(data=2, tensor=2, zero=3, sequence_parallel=True, recompute=1)]

    def measure():
        options = {"precision": precision, "device": "cpu"}
        return [[measure_engine(model, layout, ragged(), **options) for layout in layouts] for model in models]

    for model, measured in zip(models, on_ranks(4, measure), strict=True):
        for one in measured:
            assert_same(one, measure_reference(model, ragged()), 8 * torch.finfo(PRECISIONS[precision]).eps)


def record_mask(dropout, _):
    dropout.kept = torch.rand(64) > dropout.p


@pytest.mark.parametrize("sequence_parallel", sweep_except([False, True], True))
def test_dropout_is_equal_on_replicas_differs_on_shards_and_is_replayed(sequence_parallel):
    rates = {"attention_dropout": 0.3, "resid_dropout": 0.3, "embed_dropout": 0.3}
    model = tiny("gpt_neo", torch.float64, **rates)

    def edit(plan, inner):
        # Attention's last dropout gets each rank's term of a sum. The MLP's is a replacement, which gets the sum.
        plan["*.mlp.dropout"].replace(lambda old: torch.nn.Dropout(old.p))
        plan["*.ln_2"].replace(lambda old: torch.nn.Sequential(old, torch.nn.Dropout(0.3)))
        plan["*.attention"].recompute(inner)

    def step(recompute, inner=False):
        layout = Layout(tensor=4, sequence_parallel=sequence_parallel, recompute=recompute)
        options = {"optimizer": GradientsAsWeights, "precision": "fp64", "device": "cpu"}
        engine = plait.Engine(model, layout=layout, plan=lambda plan: edit(plan, inner), **options)
        modules = engine._model.root.model.named_modules()
        dropouts = {name: module for name, module in modules if isinstance(module, torch.nn.Dropout)}
        for dropout in dropouts.values():
            dropout.register_forward_pre_hook(record_mask)
        engine.step(ragged())
        kept = {name: tuple(dropout.kept.tolist()) for name, dropout in dropouts.items()}
        return all_gather_call("masks", lambda: kept), engine.full_state_dict()

    (masks, gradients), *recomputed = on_ranks(4, lambda: [step(0), step(1), step(0, inner=True)])
    for name in masks[0]:
        is_own = "attn_dropout" in name or (sequence_parallel and ("ln_2" in name or "mlp" in name))
        assert len({rank[name] for rank in masks}) == (4 if is_own else 1), name
    assert len(set(masks[0].values())) == len(masks[0]) == 13
    for _, again in recomputed:
        assert_bit_equal(again, gradients)


def test_a_layout_that_does_not_fit_the_ranks_names_one_that_does():
    with pytest.raises(
        plait.Refusal, match=r"multiple of 4 ranks, but this job has 6\. Set layout\.data=3 layout\.tensor=2"
    ):
        Layout(tensor=4).on(6)
    assert Layout(tensor=2).on(6).data == 3


def test_attention_whose_row_parallel_layer_lies_in_another_module_is_split():
    model = tiny("bert", torch.float64, is_decoder=True, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    assert_parity(model, [Layout(tensor=2)], ragged())


def test_a_loss_draws_the_same_random_numbers_on_all_ranks_after_the_head():
    def draws():
        drawn = []

        def loss(out, rows):
            total = -out.logprobs.sum()
            drawn.append(torch.rand(()).item())
            return plait.Loss(total, out.mask.sum())

        plait.Engine(tiny(), layout=Layout(tensor=2), optimizer=adamw, device="cpu").step(ragged(), loss)
        return all_gather_call("draws", lambda: drawn)

    first, second = on_ranks(2, draws)
    assert first and first == second

"""2D, 2.5D and 3D tensor parallel shard every weight and activation, and give the reference's numbers."""

import copy
import re
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

import plait
from examples.fused_tensor_parallel import edit as fused_plan
from plait import Layout
from plait.distributed.comm import ThreadGroup, run_on_threads
from plait.distributed.sync import all_gather_call
from plait.kernels import lm_head
from plait.kernels.fp64 import force_fp64
from plait.parallel.tensor_nd.matmul import DepthShards, Linear3D, SummaLinear, TensorMesh, chunk_range
from tests.support.batches import ragged
from tests.support.marks import layout_id, sweep_except, sweep_only
from tests.support.models import FAMILIES, tiny
from tests.support.parity import (
    assert_bit_equal,
    assert_parity,
    assert_same,
    measure_engine,
    measure_reference,
    on_ranks,
    reference_output,
    sgd,
)

MODES = {
    "2d": Layout(tensor=4, tensor_mode="2d"),
    "2.5d": Layout(tensor=8, tensor_mode="2.5d", tensor_depth=2),
    "3d": Layout(tensor=8, tensor_mode="3d"),
}
DENSE = [family for family in FAMILIES if family != "mixtral"]
FP64 = {"precision": "fp64", "device": "cpu"}


@pytest.mark.slow
@pytest.mark.parametrize("mode", sweep_except(MODES, "2d"))
@pytest.mark.parametrize("family", sweep_except(DENSE, "gptj", "gpt_neox", "llama"))
def test_dense_family(family, mode):
    assert_parity(tiny(family, torch.float64), [MODES[mode]], ragged())


@pytest.mark.slow
@pytest.mark.parametrize("mode", sweep_except(MODES, "2d"))
def test_fp32_with_recompute_and_one_row(mode):
    assert_parity([tiny("gpt2"), tiny("gemma3_text")], [replace(MODES[mode], recompute=1)], ragged((17,)))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "layout",
    [
        replace(MODES["2.5d"], data=2, zero=1),
        replace(MODES["2.5d"], pipeline=2, pipeline_schedule="interleaved", micro_batch_tokens=32),
        replace(MODES["3d"], data=2, pipeline=2, zero=3, recompute=1, micro_batch_tokens=32),
    ],
    ids=layout_id,
)
def test_with_data_and_pipeline_parallel_on_16_or_32_ranks(layout):
    assert_parity(tiny("gpt2", torch.float64), [layout], ragged((23, 4, 31, 9, 9, 17, 3, 12, 20, 5, 7)))


@pytest.mark.parametrize(
    "layout",
    [*sweep_only([Layout(tensor=9, tensor_mode="2d")]), pytest.param(MODES["3d"], marks=pytest.mark.slow)],
    ids=layout_id,
)
def test_sizes_that_do_not_divide(layout):
    uneven = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 2, "intermediate_size": 7}
    models = [
        tiny("qwen3", torch.float64, hidden_size=11, vocab_size=53, **uneven),
        tiny("qwen3", torch.float64, head_dim=24, vocab_size=53),  # a head's norm looks like one of the hidden state
        tiny("gpt2", torch.float64, n_embd=5, n_head=1, vocab_size=53),
    ]
    assert_parity(models, [layout], ragged(vocabulary=53))


def test_a_mesh_of_one_row_and_of_one_rank():
    assert_parity(tiny("gpt2"), [Layout(tensor=2, tensor_mode="2.5d", tensor_depth=2)], ragged())
    assert_parity(tiny("gpt2"), [Layout(tensor_mode="3d")], ragged())


@pytest.mark.parametrize("is_3d", [False, True])
def test_fprop_dgrad_and_wgrad_on_a_side_of_three(is_3d):
    x, w, y = (torch.randn(shape, dtype=torch.float64) for shape in ((18, 11), (11, 7), (18, 7)))
    groups = ThreadGroup.connected(27)

    def check(rank):
        mesh = TensorMesh.of(groups[rank], (3, 3, 3), is_3d)
        depth, row, column = mesh.depth.rank, mesh.row.rank, mesh.column.rank
        x_rows, own_m = chunk_range(range(18), 9, 3 * depth + row), chunk_range(range(11), 3, column)
        y_rows = chunk_range(range(18), 9, 3 * depth + mesh.inner_batch.rank)
        own_n = chunk_range(range(7), 3, mesh.inner_features.rank)
        if is_3d:
            w_rows, summed = chunk_range(own_m, 3, depth), range(18)
            algorithm = Linear3D(
                mesh.column, mesh.row, DepthShards(mesh.depth, 0, [len(chunk_range(own_m, 3, n)) for n in range(3)])
            )
        else:
            w_rows, summed = chunk_range(range(11), 3, row), chunk_range(range(18), 3, depth)
            algorithm = SummaLinear(mesh, [3, 4, 4])
        own_x, own_w, own_y = x[x_rows][:, own_m], w[w_rows][:, own_n], y[y_rows][:, own_n]
        torch.testing.assert_close(algorithm.fprop(own_x, own_w), (x @ w)[y_rows][:, own_n])
        torch.testing.assert_close(algorithm.dgrad(own_y, own_w), (y @ w.T)[x_rows][:, own_m])
        torch.testing.assert_close(algorithm.wgrad(own_x, own_y), (x[summed].T @ y[summed])[w_rows][:, own_n])

    run_on_threads(groups, check)


@pytest.mark.parametrize("mode", sweep_except(MODES, "2.5d"))
def test_weights_and_activations_are_sharded_throughout_and_export_whole(mode, tmp_path):
    model, layout = tiny("gpt2", vocab_size=96), MODES[mode]

    def run():
        engine = plait.Engine(model, layout=layout, optimizer=sgd, device="cpu")
        engine.export(tmp_path)
        body, sizes = engine._model.root.model.transformer, set()
        for module in (body.drop, *body.h, body.ln_f):
            module.register_forward_hook(lambda module, args, output: sizes.add(output.numel()))
        engine.step(ragged((12,) * 4, vocabulary=96))
        matrices = sum(shard.numel() for shard in engine.optimizer.param_groups[0]["params"] if shard.ndim == 2)
        return all_gather_call("sizes", lambda: (sizes, matrices))

    whole = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim == 2)
    share = ({4 * 12 * 24 // layout.tensor}, whole * layout.tensor_depth // layout.tensor)
    assert on_ranks(layout.ranks, run) == [share] * layout.ranks
    assert_bit_equal(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("mode", sweep_except(["2d", "3d"], "2d"))
def test_a_loss_of_ones_own_that_reads_everything_in_several_chunks(mode):
    model, batch = tiny("gemma2", torch.float64), ragged((60, 50, 61, 55, 47, 58, 3, 60))
    heads = {"value": torch.nn.Linear(24, 1, dtype=torch.float64)}

    def loss(out, rows):
        values = (out.heads["value"].square() + out.logits.sin().mean(-1, keepdim=True))[..., 0] * out.mask
        return plait.Loss(values.sum() + out.entropy.sum() - out.logprobs.sum(), out.mask.sum())

    def run():
        lm_head._CHUNK_LOGITS["cpu"] = 1
        scores = plait.Engine(model, layout=MODES[mode], **FP64).score(batch, lambda out, rows: out.logprobs)
        return scores, [measure_engine(model, MODES[mode], batch, own, heads=heads, **FP64) for own in (loss, None)]

    scores, measured = on_ranks(MODES[mode].ranks, run)
    for own, found in zip((loss, None), measured, strict=True):
        assert_same(found, measure_reference(model, batch, own, heads), 1e-10)
    with force_fp64(torch.float64):
        torch.testing.assert_close(scores, reference_output(copy.deepcopy(model), batch).logprobs, rtol=0, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("mode", sweep_except(["2d", "3d"], "2d"))
def test_a_plan_that_was_written_for_1d_runs_with_its_fusions(mode):
    assert_parity(tiny("gpt_neo", torch.float64), [MODES[mode]], ragged(), plan=fused_plan)


@pytest.mark.slow
def test_every_rank_drops_out_other_values_and_recompute_replays_them():
    model = tiny("gpt2", torch.float64, attn_pdrop=0.3, embd_pdrop=0.3, resid_pdrop=0.3)
    heads = {"noisy": torch.nn.Dropout(0.5)}

    def loss(out, rows):
        return plait.Loss(out.heads["noisy"].sum() - out.logprobs.sum(), out.mask.sum())

    def run():
        engine, masks = plait.Engine(model, layout=MODES["2d"], optimizer=sgd, device="cpu"), []
        dropout = engine._model.root.model.transformer.drop
        dropout.register_forward_hook(lambda module, args, output: masks.append(str((output == 0).tolist())))
        engine.step(ragged((9, 9)))
        layouts = [replace(MODES["2d"], recompute=share) for share in (0, 1)]
        measured = [measure_engine(model, layout, ragged(), loss, heads=heads, **FP64) for layout in layouts]
        return all_gather_call("masks", lambda: masks[0]), *measured

    masks, plain, recomputed = on_ranks(4, run)
    assert len(set(masks)) == 4
    assert_same(recomputed, plain, 1e-14)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"tensor": 8, "tensor_mode": "2d"},
            "a square of ranks, but layout.tensor=8. Set layout.tensor=4 or layout.tensor=9",
        ),
        ({"tensor": 9, "tensor_mode": "3d"}, "Set layout.tensor=8 or layout.tensor=27"),
        ({"tensor": 12, "tensor_mode": "2.5d", "tensor_depth": 2}, "=8 or layout.tensor=18 or layout.tensor_depth=3"),
        ({"tensor": 8, "tensor_mode": "3d", "tensor_depth": 2}, "is for layout.tensor_mode=2.5d"),
        ({"tensor_mode": "4d"}, "one of 1d, 2d, 2.5d, 3d"),
    ],
)
def test_rank_counts_that_make_no_mesh(fields, message):
    with pytest.raises(plait.Refusal, match=re.escape(message)):
        Layout(**fields)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "edit", "message"),
    [
        (tiny("mixtral"), None, r"no split for model\.layers\.\*\.mlp"),
        (tiny("gpt2"), lambda plan: plan["*.h.1.attn"].whole(), r"no split for transformer\.h\.\*\.attn"),
        (tiny("llama"), lambda plan: plan["model.norm"].whole(), r"no split for model\.norm"),
        (tiny("diffllama"), None, r"no split for model\.layers\.\*\.self_attn"),
        (torch.nn.Sequential(torch.nn.Linear(2, 2)), None, "no split can be probed"),
    ],
)
def test_a_part_that_2d_cannot_shard_is_refused_with_1d_as_the_remedy(model, edit, message):
    with pytest.raises(plait.Refusal, match=f"{message}.*Set layout.tensor_mode=1d"):
        on_ranks(4, lambda: plait.Engine(model, layout=MODES["2d"], plan=edit, device="cpu"))

"""The GPU's fast paths against the stock model."""

import copy
import math

import pytest
import torch

import plait
from plait import Layout, compat
from plait.kernels import lm_head, softmax
from plait.parallel import compile as compiling
from tests.support.adapters import make_peft_model, measure_peft
from tests.support.batches import ragged
from tests.support.gpu import HALF_PRECISIONS, on_gpus, tiny_with_head_dim
from tests.support.models import tiny
from tests.support.parity import (
    adamw,
    assert_same,
    logged_warnings,
    measure_engine,
    measure_reference,
)

pytestmark = pytest.mark.gpu


def calls_of(name):
    """A list that grows with each call of a function in `compat`, for the rest of this rank's life."""
    calls, function = [], getattr(compat, name)
    setattr(compat, name, lambda *args: calls.append(len(args[0][0])) or function(*args))
    return calls


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "mistral", "qwen2", "gemma2", "gemma3_text", "phi3"])
def test_flash_attention_keeps_rows_apart_and_to_their_windows(family):
    model, batch = tiny_with_head_dim(8, family), ragged((23, 4, 31, 9, 1, 17, 3))
    precision, tolerance = HALF_PRECISIONS[0 if "gemma" in family else 1]

    def measure():
        calls = calls_of("flash_forward")
        return measure_engine(model, Layout(recompute=0.5), batch, precision=precision), calls

    measured, tokens = on_gpus(measure, ranks=1)
    assert_same(measured, measure_reference(model, batch), tolerance)
    assert measured.warnings == []
    assert (88 in tokens) == (family != "gemma2")  # which caps its scores


@pytest.mark.parametrize("width", [64, 128])
def test_rows_of_one_round_length_go_to_cudnn_on_gpus_where_it_is_faster(width):
    model, batch = tiny_with_head_dim(width), ragged((512,) * 3)

    def measure():
        calls = calls_of("cudnn_forward")
        measured = measure_engine(model, Layout(), batch, precision="fp16")
        return measured, calls, torch.cuda.get_device_capability()

    measured, rows, capability = on_gpus(measure, ranks=1)
    assert_same(measured, measure_reference(model, batch), 5e-3)
    assert (3 in rows) == (capability >= (9, 0))


@pytest.mark.parametrize("size", [97, 50257, 128256])
def test_the_fused_loss_with_banned_tokens_and_ruined_logits(size):
    def run():
        logits = (5 * torch.randn(4, size, device="cuda")).bfloat16()
        logits[1, :-3], logits[2, 5], logits[3, 5] = -math.inf, math.nan, math.inf
        targets, ones = torch.full((4,), size - 1, device="cuda"), torch.ones(4, device="cuda")
        assert softmax.is_supported(logits)
        picked, entropies, grad_logits, _ = softmax.score(logits, targets, ones, ones)
        logprobs = logits[:2].double().log_softmax(-1)
        torch.testing.assert_close(picked[:2], logprobs[:, -1].float())
        torch.testing.assert_close(entropies[:2], torch.special.entr(logprobs.exp()).sum(-1).float())
        assert grad_logits[:2].isfinite().all() and not grad_logits[1, :-3].any() and not picked[2:].isfinite().any()

    on_gpus(run, ranks=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("given", [(), ("picked",), ("entropy",), ("picked", "entropy")])
def test_the_triton_kernel_gives_the_formula(given, dtype):
    """Few enough rows for Triton's interpreter, over two whole blocks of the vocabulary and a short one."""

    def run():
        logits, targets = (4 * torch.randn(3, 20000)).to(dtype), torch.tensor([0, 8192, 19999])
        weights = [torch.randn(3) if name in given else None for name in ("picked", "entropy")]
        found = softmax.score(logits.cuda(), targets.cuda(), *(None if own is None else own.cuda() for own in weights))
        exact = logits.double().requires_grad_()
        logprobs = exact.log_softmax(-1)
        scores = logprobs[range(3), targets], -(logprobs.exp() * logprobs).sum(-1)
        for own, expected in zip(found, scores, strict=False):
            torch.testing.assert_close(own.cpu(), expected.float())
        if not given:
            return found[2].numel() == 0
        sum((own * weight).sum() for own, weight in zip(scores, weights, strict=True) if weight is not None).backward()
        torch.testing.assert_close(found[2].cpu(), exact.grad.to(dtype))
        return True

    assert on_gpus(run, ranks=1)


def test_the_heads_chunks_add_up():
    model, batch = tiny("gemma2"), ragged((60, 50, 61, 55, 47))

    def measure():
        lm_head._CHUNK_LOGITS["cuda"] = 97 * 64
        return measure_engine(model, Layout(), batch, precision="fp16")

    assert_same(on_gpus(measure, ranks=1), measure_reference(model, batch), 5e-3)


@pytest.mark.slow
def test_compiled_blocks_give_the_reference_gradients_and_serve_all_lengths():
    model = tiny_with_head_dim(64)
    batches = [ragged(lengths) for lengths in [(700, 31, 402), (1500,), (512,) * 4, range(2, 90), (9, 4)]]

    def measure():
        compiling._MIN_PARAMETERS = 0
        with logged_warnings() as said:
            layouts = (Layout(data=1, recompute=number % 2) for number in range(len(batches)))
            measured = [measure_engine(model, *pair, precision="fp16") for pair in zip(layouts, batches, strict=True)]
        return measured, said, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    measured, said, graphs = on_gpus(measure, ranks=1)
    assert (said, graphs) == ([], 1)
    for each, batch in zip(measured, batches, strict=True):
        assert_same(each, measure_reference(model, batch), 5e-3)


@pytest.mark.slow
def test_compiled_blocks_with_lora_give_pefts_gradients(tmp_path):
    model, batch = tiny_with_head_dim(8), ragged(range(2, 60))
    expected = measure_peft(make_peft_model(copy.deepcopy(model), tmp_path), batch)

    def measure():
        compiling._MIN_PARAMETERS = 0
        with logged_warnings() as said:
            measured = measure_engine(model, Layout(), batch, precision="fp16", lora={"adapter": tmp_path})
        return measured, said, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    measured, said, graphs = on_gpus(measure, ranks=1)
    assert (said, graphs) == ([], 1)
    assert_same(measured, expected, 5e-3)


@pytest.mark.slow
def test_compiled_blocks_and_flash_attention_replay_dropout():
    model, batch = tiny_with_head_dim(8, "gpt2", attn_pdrop=0.3, resid_pdrop=0.3, n_layer=1), ragged(range(2, 60))

    def measure():
        eager = measure_engine(model, Layout(), batch, precision="fp16")
        compiling._MIN_PARAMETERS = 0
        with logged_warnings() as said:
            return eager, measure_engine(model, Layout(recompute=1), batch, precision="fp16"), said

    eager, compiled, said = on_gpus(measure, ranks=1)
    assert said == []
    assert_same(compiled, eager, 5e-3)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.slow
def test_recompute_keeps_attention_over_long_rows(is_compiled):
    model, long, short = tiny_with_head_dim(64), ragged((1100, 9)), ragged((600, 509))

    def measure():
        compiling._MIN_PARAMETERS = 0 if is_compiled else math.inf
        calls, counts = calls_of("flash_forward"), []
        engine = plait.Engine(model, layout=Layout(recompute=1), optimizer=adamw, precision="fp16")
        engine.step(long)  # with its trials
        for batch in (long, short):
            calls.clear()
            engine.step(batch)
            counts.append(len(calls))
        return measure_engine(model, Layout(recompute=1), long, precision="fp16"), counts

    measured, counts = on_gpus(measure, ranks=1)
    assert_same(measured, measure_reference(model, long), 5e-3)
    assert counts == [model.config.num_hidden_layers, 2 * model.config.num_hidden_layers]

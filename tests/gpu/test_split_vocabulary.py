"""The fused loss on a vocabulary that tensor ranks split unevenly."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

import plait
from plait import Layout, fast_paths
from plait.distributed.comm import DistGroup
from plait.distributed.sync import all_gather_call
from plait.fast_paths import FastPath
from plait.kernels import softmax
from plait.kernels.lm_head import VocabShard
from tests.support.batches import ragged
from tests.support.gpu import host_syncs, on_gpus
from tests.support.marks import sweep_except
from tests.support.models import tiny
from tests.support.parity import assert_same, measure_engine, measure_reference

pytestmark = pytest.mark.gpu


def test_the_kernels_give_the_formula_with_no_host_wait():
    """Few enough rows for Triton's interpreter. One ties across the cut, and one has a whole shard banned."""
    cuts, targets = [0, 9001, 9300], torch.tensor([0, 9000, 9001, 9299])
    logits, weights = (4 * torch.randn(4, 9300)).bfloat16(), torch.randn(2, 4)
    logits[0, [8500, 9100]], logits[2, :9001], logits[3, 9299] = 30, -math.inf, 30

    def run():
        own = range(*cuts[dist.get_rank() :][:2])
        vocabulary, found = VocabShard(9300, own, DistGroup(dist.group.WORLD)), []
        inputs = [each.cuda() for each in (logits[:, own.start : own.stop], targets, *weights)]
        assert softmax.is_supported(inputs[0], is_shard=True)
        assert host_syncs(lambda: found.extend(vocabulary.score_fused(*inputs, entropy=True))) == []
        return all_gather_call("scores", lambda: [each.cpu() for each in found])

    picked, entropies, gradients, predictions = zip(*on_gpus(run), strict=True)
    exact = logits.double().clamp(min=-1e4).requires_grad_()
    logprobs = exact.log_softmax(-1)
    scores = logprobs[range(4), targets], -(logprobs.exp() * logprobs).sum(-1)
    torch.testing.assert_close(sum(picked), scores[0].float())
    torch.testing.assert_close(entropies, (scores[1].float(),) * 2)
    torch.testing.assert_close(torch.cat(gradients, 1), torch.autograd.grad(scores, exact, [*weights])[0].bfloat16())
    torch.testing.assert_close(predictions, (logits.argmax(-1),) * 2)


def with_entropy(out, rows):
    return plait.Loss(-out.logprobs.sum() - 0.5 * out.entropy.sum(), out.mask.sum())


@pytest.mark.parametrize("loss", [None, with_entropy])
def test_a_rank_with_the_kernels_beside_one_without(loss):
    model, batch = tiny("llama", num_hidden_layers=1), ragged((20, 11))

    def run():
        without = fast_paths.disabled(FastPath.FUSED_LOSS) if dist.get_rank() else nullcontext()
        with without, fast_paths.recording() as record:
            measured = measure_engine(model, Layout(tensor=2), batch, loss, precision="fp16")
        return measured, all_gather_call("ran", lambda: FastPath.FUSED_LOSS in record.ran)

    measured, ran = on_gpus(run, self_tests=False)
    assert ran == [True, False]
    assert_same(measured, measure_reference(model, batch, loss), 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("loss", sweep_except([None, with_entropy], None))
def test_the_padding_of_2d_tensor_parallel(loss):
    model, batch = tiny("llama", num_hidden_layers=1), ragged((20, 11, 6))

    def run():
        with fast_paths.recording() as record:
            measured = measure_engine(model, Layout(tensor=4, tensor_mode="2d"), batch, loss, precision="fp16")
        return measured, FastPath.FUSED_LOSS in record.ran

    measured, ran = on_gpus(run, 4, self_tests=False)
    assert ran
    assert_same(measured, measure_reference(model, batch, loss), 5e-3)

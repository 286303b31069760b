"""What the LM head does to its logits on the CPU, beside its products."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from plait import fast_paths
from plait.cpu import onednn
from plait.fast_paths import FastPath
from plait.kernels.lm_head import LMHead, VocabShard, cross_entropy_sum

TOKENS, WIDTH, VOCABULARY = 20, 8, 9000


class Passes(TorchDispatchMode):
    """Counts the operators that write a tensor of the logits' size."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view and isinstance(result, torch.Tensor) and result.shape == (TOKENS, VOCABULARY):
            self.counts[op.overloadpacket.__name__] += 1
        return result


@pytest.mark.skipif(not onednn._has_avx2(), reason="oneDNN is used on x86 only")
@pytest.mark.parametrize("is_frozen", [False, True])
def test_one_softmax_in_place_after_onednns_product_with_only_avx2(is_frozen, monkeypatch):
    monkeypatch.setattr(onednn, "_has_avx512", lambda: False)
    layer = torch.nn.Linear(WIDTH, VOCABULARY, bias=False).requires_grad_(not is_frozen)
    hidden, targets = torch.randn(TOKENS, WIDTH, requires_grad=True), torch.randint(VOCABULARY, (TOKENS,))
    trained = [] if is_frozen else [layer.weight]
    head = LMHead(layer, trained, layer, VocabShard.unsharded(VOCABULARY))
    with Passes() as passes, fast_paths.recording() as record:
        total, _ = cross_entropy_sum(head, hidden, targets, 1)
    assert passes.counts == {"_linear_pointwise": 1, "softmax": 1, "scatter_": 1}
    assert FastPath.ONEDNN in record.ran
    expected = torch.nn.functional.cross_entropy(layer(hidden), targets, reduction="sum")
    torch.testing.assert_close(*((each, torch.autograd.grad(each, [hidden, *trained])) for each in (total, expected)))


@pytest.mark.parametrize("gap", [200, torch.inf])
def test_a_target_whose_probability_underflows_keeps_its_logprob(gap):
    logits = torch.tensor([[0.0, -gap, -1.0]])
    logprobs, predictions, grad = VocabShard.unsharded(3).score(logits.clone(), torch.tensor([1]), None, True)
    torch.testing.assert_close(logprobs, logits.log_softmax(-1)[:, 1])
    torch.testing.assert_close(grad, logits.softmax(-1) - torch.tensor([0, 1, 0]))
    assert predictions.tolist() == [0]

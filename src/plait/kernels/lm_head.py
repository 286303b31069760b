"""The language-model head and its cross-entropy, in chunks of tokens, so that a micro-batch's logits never exist whole.

`cross_entropy_sum` is the built-in loss, and `token_scores` gives a custom loss its log-probabilities. Both work on a
vocabulary that is sharded over tensor-parallel ranks.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from plait import fast_paths
from plait.cpu import onednn
from plait.distributed.comm import Group, reduce_from_tp_region
from plait.fast_paths import FastPath
from plait.kernels import softmax
from plait.kernels.fp64 import at_least_fp32
from plait.self_test import is_close, passes_self_test

# Enough tokens for an efficient matrix product, and no more: up to two buffers of this many logits are live.
_CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}
_ARGMAX_BLOCK = 256

GradSums = dict[Tensor, Tensor]
"""Maps each parameter to its gradient so far, in at least fp32."""


@dataclass(frozen=True)
class VocabShard:
    """This rank's shard of the vocabulary, and a softmax over all shards, as in Megatron's vocab-parallel loss."""

    size: int
    own: range
    """The tokens whose logits this rank has."""
    group: Group

    @classmethod
    def unsharded(cls, size: int) -> "VocabShard":
        return cls(size, range(size), Group())

    def locate(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's index in this shard, and whether it lies there. Other tokens get index 0."""
        is_local = (tokens >= self.own.start) & (tokens < self.own.stop)
        return (tokens - self.own.start).where(is_local, 0), is_local

    def pick(self, logprobs: Tensor, targets: Tensor) -> Tensor:
        """Return each target's log-probability, or 0 if it lies in another shard."""
        index, is_local = self.locate(targets[:, None])
        return logprobs.gather(1, index).where(is_local, 0)[:, 0]

    def log_softmax(self, logits: Tensor, may_overwrite: bool = False) -> Tensor:
        """Normalize this shard's logits over the whole vocabulary."""
        if self.group.size > 1:
            return self.predict(logits, may_overwrite)[0]
        return _normalize(torch.log_softmax, logits, may_overwrite)

    def predict(self, logits: Tensor, may_overwrite: bool = False) -> tuple[Tensor, Tensor]:
        """Return `log_softmax`, and the argmax over the whole vocabulary."""
        index = _argmax(logits)
        if self.group.size == 1:
            return _normalize(torch.log_softmax, logits, may_overwrite), index[:, 0]
        largest = logits.gather(1, index)
        logprobs = _normalize(torch.log_softmax, logits, may_overwrite)
        logsumexps, predictions = self._compare(largest - logprobs.gather(1, index), largest, index)
        return logprobs.add_(logsumexps.log_softmax(0)[self.group.rank]), predictions[:, 0]

    def score(
        self, logits: Tensor, targets: Tensor, weights: Tensor | None, may_overwrite: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return what `pick` would, the argmax, and the gradient of the cross-entropies times a column of `weights`.

        It takes one exponential for each logit, where `log_softmax` and `exp` would take two.
        """
        (target, is_local), index = self.locate(targets[:, None]), _argmax(logits)
        picked, largest = (logits.gather(1, each).to(at_least_fp32(logits.dtype)) for each in (target, index))
        grad = _normalize(torch.softmax, logits, may_overwrite)
        largest_logprobs, factors = grad.gather(1, index).log_(), weights  # this probability can't underflow
        if self.group.size > 1:
            logsumexps, index = self._compare(largest - largest_logprobs, largest, index)
            log_shares = logsumexps.log_softmax(0)[self.group.rank]
            largest_logprobs += log_shares
            factors = log_shares.exp() if weights is None else log_shares.exp() * weights
        logprobs = picked - largest + largest_logprobs
        at_target = logprobs.expm1().where(is_local, logprobs.exp())
        grad = grad if factors is None else grad.mul_(factors)
        grad.scatter_(1, target, at_target if weights is None else at_target * weights)
        return logprobs.where(is_local, 0)[:, 0], index[:, 0], grad

    def score_fused(
        self, logits: Tensor, targets: Tensor, grad_logprobs: Tensor | None, grad_entropy: Tensor | None, entropy: bool
    ) -> softmax.Scores:
        """Return `softmax.score` over the whole vocabulary, with log-probabilities as `pick` gives them.

        It joins the collectives of `predict` and `entropy`, so each rank decides alone whether to use the kernels.
        """
        own = softmax.summarize(logits)
        by_rank, predictions = self._compare(own.logsumexps, own.largest, own.argmax)
        logsumexps = by_rank.logsumexp(0)
        index, is_local = self.locate(targets)
        logprobs = (logits.gather(1, index[:, None])[:, 0] - logsumexps).where(is_local, 0)
        entropies = grad_logits = logits.new_empty(0)
        if entropy:
            entropies = self.group.all_reduce((own.logsumexps - logsumexps).exp() * (logsumexps - own.means))
        if grad_logprobs is not None or grad_entropy is not None:
            inputs = logits, targets - self.own.start, grad_logprobs, grad_entropy
            grad_logits = softmax.differentiate(*inputs, logsumexps, entropies if entropy else None)
        return softmax.Scores(logprobs, entropies, grad_logits, predictions)

    def _compare(self, logsumexps: Tensor, largest: Tensor, argmax: Tensor) -> tuple[Tensor, Tensor]:
        """Exchange these three numbers a token. Return all shards' logsumexps, and the whole vocabulary's argmax."""
        own = logsumexps, largest, argmax + self.own.start  # fp32 holds ids up to 2**24
        logsumexps, largest, tokens = self.group.all_gather(torch.stack(own)).unbind(1)
        return logsumexps, tokens.where(largest == largest.amax(0), self.size).amin(0).long()

    def entropy(self, logprobs: Tensor) -> Tensor:
        return self.group.all_reduce(torch.special.entr(logprobs.exp()).sum(-1))

    def all_gather_logits(self, logits: Tensor) -> Tensor:
        """Return the logits of the whole vocabulary. The result is differentiable."""
        if self.group.size == 1:
            return logits
        return reduce_from_tp_region(nn.functional.pad(logits, (self.own.start, self.size - self.own.stop)), self.group)


def _normalize(function: Callable[..., Tensor], logits: Tensor, may_overwrite: bool) -> Tensor:
    if may_overwrite and logits.is_cpu and logits.dtype == at_least_fp32(logits.dtype):
        return function(logits, -1, out=logits)
    return function(logits, -1, dtype=at_least_fp32(logits.dtype))


def _argmax(logits: Tensor) -> Tensor:
    """Return each row's argmax as a column. On the CPU only `amax` is vectorized, so that finds its block first."""
    size = logits.shape[1]
    block = min(_ARGMAX_BLOCK, size // 32)  # so that its indices stay small beside the logits
    if not logits.is_cpu or block < 2:
        return logits.argmax(1, keepdim=True)
    whole = (size - 1) // block * block
    blocks, rest = logits[:, :whole].unflatten(1, (-1, block)), logits[:, whole:]
    start = torch.cat([blocks.amax(2), rest.amax(1, keepdim=True)], 1).argmax(1, keepdim=True) * block
    columns = (start + torch.arange(block, device="cpu")).clamp_(max=size - 1)
    return start + logits.gather(1, columns).argmax(1, keepdim=True)


def count_chunks(tokens: int, vocabulary: int, ranks: int, device: str) -> int:
    """Return the number of chunks in which the head runs, for a vocabulary that is sharded over `ranks` ranks."""
    return -(-tokens // max(64, _CHUNK_LOGITS[device] * ranks // vocabulary))


@dataclass(frozen=True)
class LMHead:
    """Everything between a token's last hidden state and its logits."""

    logits: Callable[[Tensor], Tensor]
    parameters: list[nn.Parameter]
    product: nn.Module | None
    """The linear layer that projects onto the vocabulary, if `logits` calls one."""
    vocabulary: VocabShard
    has_padding: bool = False
    """Whether some tokens are padding. They have negative targets, and add nothing to the loss."""
    aliases: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """Maps a tied weight to the tensor through which its gradient should flow: see `share_tied_gradient`."""
    chunk_divisor: int = 1
    """Chunks have this many times fewer tokens, for a loss that holds more buffers for each."""

    @property
    def autograd_inputs(self) -> list[Tensor]:
        return [self.aliases.get(parameter, parameter) for parameter in self.parameters]

    def chunks(self, hidden: Tensor) -> Iterator[slice]:
        """Yield equal chunks of tokens, since a short last one would cost a whole pass over the weights."""
        logits = self.vocabulary.size * self.chunk_divisor
        count = count_chunks(len(hidden), logits, self.vocabulary.group.size, hidden.device.type)
        for chunk in range(count):
            yield slice(len(hidden) * chunk // count, len(hidden) * (chunk + 1) // count)

    def can_fuse_softmax(self, logits: Tensor) -> bool:
        """Return whether GPU kernels can compute the scores and the gradient of these logits."""
        return logits.is_cuda and softmax.is_supported(logits, self._may_lack_targets)

    def score_fused(
        self,
        logits: Tensor,
        targets: Tensor,
        grad_logprobs: Tensor | None = None,
        grad_entropy: Tensor | None = None,
        entropy: bool = False,
    ) -> softmax.Scores:
        if not self._may_lack_targets:
            return softmax.score(logits, targets, grad_logprobs, grad_entropy)
        entropy |= grad_entropy is not None
        return self.vocabulary.score_fused(logits, targets, grad_logprobs, grad_entropy, entropy)

    @property
    def _may_lack_targets(self) -> bool:
        return self.vocabulary.group.size > 1 or self.has_padding


# --- The loss ---


def cross_entropy_sum(head: LMHead, hidden: Tensor, targets: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the summed cross-entropy, and how many targets are their logits' argmax.

    The gradients are computed in the same pass, and handed out in backward. `scale` is the gradient that the sum will
    get. It is applied early, where fp16 would underflow without it.
    """
    predictions = torch.empty_like(targets)
    if torch.is_grad_enabled():
        total = _CrossEntropySum.apply(head, targets, predictions, scale, hidden, *head.autograd_inputs)
    else:
        logprobs = hidden.new_empty(len(hidden), dtype=at_least_fp32(hidden.dtype))
        for chunk in head.chunks(hidden):
            with accumulate_wgrad({}, head.product):
                logprobs[chunk], predictions[chunk] = _predict(head, head.logits(hidden[chunk]), targets[chunk])
        total = -head.vocabulary.group.all_reduce(logprobs).sum()
    return total, (predictions == targets).sum(dtype=total.dtype)


def token_scores(head: LMHead, hidden: Tensor, targets: Tensor, entropy: bool) -> tuple[Tensor, Tensor]:
    """Return each target's log-probability and, if asked, the entropy there. Backward recomputes the chunks."""
    return _TokenScores.apply(head, targets, entropy, hidden, *head.autograd_inputs)


class _CrossEntropySum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, head: LMHead, targets: Tensor, predictions: Tensor, scale: float, hidden: Tensor, *_: Tensor
    ) -> Tensor:
        """It also fills `predictions`."""
        total, vocabulary = hidden.new_zeros((), dtype=at_least_fp32(hidden.dtype)), head.vocabulary

        def logits_grad(logits: Tensor, chunk: slice, may_overwrite: bool) -> Tensor:
            def weights(factor: float) -> Tensor:
                alike = total.new_full((len(logits),), factor)
                return alike.where(targets[chunk] >= 0, 0) if head.has_padding else alike

            if head.can_fuse_softmax(logits):
                logprobs, _, grad, predictions[chunk] = head.score_fused(logits, targets[chunk], weights(-scale))
            else:
                column = weights(scale)[:, None] if scale != 1 or head.has_padding else None
                logprobs, predictions[chunk], grad = vocabulary.score(logits, targets[chunk], column, may_overwrite)
            total.sub_(logprobs.sum())
            return grad

        ctx.gradients = chunked_backward(head, hidden, logits_grad)
        return vocabulary.group.all_reduce(total)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        # With no reference left, autograd needn't copy the gradients.
        return None, None, None, None, *vars(ctx).pop("gradients")


class _TokenScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, head: LMHead, targets: Tensor, entropy: bool, hidden: Tensor, *_: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.head = head
        ctx.save_for_backward(hidden, targets)
        ctx.set_materialize_grads(False)
        logprobs, entropies = (hidden.new_zeros(len(hidden), dtype=at_least_fp32(hidden.dtype)) for _ in range(2))
        for chunk in head.chunks(hidden):
            with accumulate_wgrad({}, head.product):
                logprobs[chunk], entropies[chunk] = _score(head, head.logits(hidden[chunk]), targets[chunk], entropy)
        return head.vocabulary.group.all_reduce(logprobs), entropies

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, targets = ctx.saved_tensors
        vocabulary = ctx.head.vocabulary

        def logits_grad(logits: Tensor, chunk: slice, may_overwrite: bool) -> Tensor:
            of_logprobs, of_entropy = (None if grad is None else grad[chunk] for grad in (grad_logprobs, grad_entropy))
            if ctx.head.can_fuse_softmax(logits):
                return ctx.head.score_fused(logits, targets[chunk], of_logprobs, of_entropy).grad_logits
            dtype = at_least_fp32(logits.dtype)
            weights = logits.new_zeros(len(logits), 1, dtype=dtype) if of_logprobs is None else of_logprobs[:, None]
            if of_entropy is None:
                return vocabulary.score(logits, targets[chunk], -weights, may_overwrite)[2]
            # d log p_t = onehot - p, and d H = -p (log p + H).
            logprobs = vocabulary.log_softmax(logits, may_overwrite)
            finite = logprobs.clamp_min(-1e4)  # a banned token has -inf, and probability 0
            factor = -weights - of_entropy[:, None] * (finite + vocabulary.entropy(logprobs)[:, None])
            index, is_local = vocabulary.locate(targets[chunk, None])
            return logprobs.exp_().mul_(factor).scatter_add_(1, index, weights.where(is_local, 0))

        return None, None, None, *chunked_backward(ctx.head, hidden, logits_grad)


def _score(head: LMHead, logits: Tensor, targets: Tensor, entropy: bool) -> tuple[Tensor, Any]:
    if head.can_fuse_softmax(logits):
        scores = head.score_fused(logits, targets, entropy=entropy)
        return scores.target_logprobs, scores.entropies if entropy else 0
    logprobs = head.vocabulary.log_softmax(logits)
    del logits
    return head.vocabulary.pick(logprobs, targets), head.vocabulary.entropy(logprobs) if entropy else 0


def _predict(head: LMHead, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    if head.can_fuse_softmax(logits):
        scores = head.score_fused(logits, targets)
        return scores.target_logprobs, scores.predictions
    logprobs, predictions = head.vocabulary.predict(logits)
    return head.vocabulary.pick(logprobs, targets), predictions


def chunked_backward(
    head: LMHead, hidden: Tensor, logits_grad: Callable[[Tensor, slice, bool], Tensor]
) -> list[Tensor | None]:
    """Run the head forward and backward on each chunk, and return the gradients of `hidden` and of its parameters.

    `logits_grad` turns a chunk's logits into their gradient, and is told whether it may overwrite them.
    """
    sums: GradSums = {}
    grad_hidden = torch.empty_like(hidden)
    for chunk in head.chunks(hidden):
        with torch.enable_grad(), accumulate_wgrad(sums, head.product):
            part = hidden[chunk].detach().requires_grad_()
            logits = head.logits(part)
        may_overwrite = _is_linear_output(logits)
        grad = logits_grad(logits.data if may_overwrite else logits.detach(), chunk, may_overwrite).to(logits.dtype)
        grad_hidden[chunk], *grads = torch.autograd.grad(logits, [part, *head.parameters], grad, allow_unused=True)
        for parameter, gradient in zip(head.parameters, grads, strict=True):
            if gradient is not None:
                sums[parameter] = gradient.to(at_least_fp32(gradient.dtype)) + sums.get(parameter, 0)
        del logits, grad
    return [grad_hidden, *(sums.pop(each).to(each.dtype) if each in sums else None for each in head.parameters)]


# --- The projection onto the vocabulary ---


@contextmanager
def overriding(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Replace a module's forward inside this block. Its hooks still run."""
    original = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if original is not None:
            module.forward = original


@contextmanager
def accumulate_wgrad(sums: GradSums, layer: nn.Module | None) -> Iterator[None]:
    """Make a linear layer add its weight's gradient to `sums`. Autograd would allocate a new one for each chunk."""
    if type(layer) is not nn.Linear or "forward" in vars(layer):
        skip_reason = "the head isn't a plain linear layer, or 2D or 3D tensor parallel splits it"
        fast_paths.applies(FastPath.FUSED_HEAD_GRADIENT, skip_reason)
        yield
        return

    def forward(states: Tensor) -> Tensor:
        return _AccumulatingLinear.apply(states, layer.bias, layer, sums)

    with overriding(layer, forward):
        yield


def _is_linear_output(logits: Tensor) -> bool:
    """Return whether the logits are only a view of the projection's output, whose values backward doesn't need."""
    node: Any = logits.grad_fn
    while node is not None and node.name().startswith(("Squeeze", "Alias", "Slice", "View", "IndexCopy")):
        node = node.next_functions[0][0]
    return hasattr(node, "sums") and logits.is_contiguous()


class _AccumulatingLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, bias: Tensor | None, layer: nn.Linear, sums: GradSums) -> Tensor:
        ctx.weight, ctx.sums = layer.weight, sums
        ctx.save_for_backward(states)
        return onednn.matmul(states, layer.weight.T, bias).detach()  # a view couldn't be written into

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        weight, flat = ctx.weight, grad_output.flatten(0, -2)
        if weight.requires_grad:
            states, total = ctx.saved_tensors[0].flatten(0, -2), ctx.sums.get(weight)
            if flat.is_cuda and _can_addmm_in_fp32(flat.device, weight.dtype):
                ctx.sums[weight] = _addmm_in_fp32(total, flat.T, states)
            elif total is None:
                ctx.sums[weight] = onednn.matmul_transposed(flat, states).to(at_least_fp32(weight.dtype))
            elif total.dtype == weight.dtype:
                onednn.matmul_transposed(flat, states, total)
            else:
                total.add_(flat.T @ states)
        else:
            fast_paths.applies(FastPath.FUSED_HEAD_GRADIENT, "the head is frozen")
        return onednn.matmul(grad_output, weight), flat.sum(0) if ctx.needs_input_grad[1] else None, None, None


def _addmm_in_fp32(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Have cuBLAS add a product of 16-bit matrices straight into an fp32 sum."""
    fast_paths.record_run(FastPath.FUSED_HEAD_GRADIENT)
    if total is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def _can_addmm_in_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    is_wanted = dtype.itemsize == 2 and fast_paths.is_allowed(FastPath.FUSED_HEAD_GRADIENT)
    return is_wanted and _addmm_passes_self_test(device, dtype)


@cache
def _addmm_passes_self_test(device: torch.device, dtype: torch.dtype) -> bool:
    def test() -> bool:
        left, right = torch.randn(2, 64, 64, device=device, dtype=dtype)
        twice = _addmm_in_fp32(_addmm_in_fp32(None, left.T, right), left.T, right)
        return is_close(twice, 2 * left.T.double() @ right.double(), 1e-4)

    return passes_self_test(FastPath.FUSED_HEAD_GRADIENT, test, device)


# --- Tied embeddings ---


@contextmanager
def share_tied_gradient(embedding: Any, head: Any) -> Iterator[dict[Tensor, Tensor]]:
    """Make a tied embedding add its few rows of gradient to the head's. Autograd would allocate a second whole matrix.

    Once `embedding` has run, the dict maps its weight to an alias. The gradient sent to that alias is written into.
    """
    aliases: dict[Tensor, Tensor] = {}
    if not _can_share_gradient(embedding, head):
        yield aliases
        return

    def forward(input: Tensor) -> Tensor:
        output, alias = _TiedEmbedding.apply(input, embedding.weight, embedding.padding_idx)
        if alias.requires_grad:  # under no_grad it would swallow the head's gradient
            aliases[embedding.weight] = alias
        return output

    with overriding(embedding, forward):
        yield aliases


def _can_share_gradient(embedding: Any, head: Any) -> bool:
    if type(embedding) is not nn.Embedding or "forward" in vars(embedding):
        return False
    is_tied = embedding.weight is getattr(head, "weight", None)
    is_plain = embedding.max_norm is None and not embedding.scale_grad_by_freq and not embedding.sparse
    is_trained = embedding.weight.requires_grad and torch.is_grad_enabled()
    return is_tied and is_plain and is_trained and embedding.weight.is_cpu  # a GPU's index_add_ isn't deterministic


class _TiedEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, padding_idx: int | None) -> tuple[Tensor, Tensor]:
        ctx.shape, ctx.padding_idx = weight.shape, -1 if padding_idx is None else padding_idx
        ctx.save_for_backward(tokens)
        ctx.set_materialize_grads(False)
        return nn.functional.embedding(tokens, weight), weight.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor | None, grad_weight: Tensor | None) -> tuple[None, Tensor | None, None]:
        if grad_output is not None:
            (tokens,) = ctx.saved_tensors
            is_real = tokens != ctx.padding_idx
            grad_weight = grad_output.new_zeros(ctx.shape) if grad_weight is None else grad_weight
            grad_weight.index_add_(0, tokens[is_real], grad_output[is_real])
        return None, grad_weight, None

"""torch's fused attention kernels for GPUs, with the signatures of `blockwise_attention`, and what each can't take.

Tensors are `[tokens, heads, head_dim]` (THD). cuDNN and the memory-efficient kernel take `[batch, heads, length,
head_dim]` (BHLD).
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from plait import compat
from plait.fast_paths import FastPath
from plait.kernels.blockwise_attention import AttentionOptions, Results

CUDNN_MULTIPLE = 256
"""cuDNN builds a kernel for each new shape, so it gets only multiples of this length, which come again."""
MAX_FLASH_HEAD_DIM = 256
_HEAD_DIM_MULTIPLE = 8
_LOGSUMEXP_MULTIPLE = 32
"""The memory-efficient kernel pads each sequence's logsumexp to a multiple of this, with infinities."""
_CUDNN_HEAD_DIMS = (64, 128)
_AFTER_PREFIX = "context parallel all-gathers keys and values, so they outnumber the queries"


class FusedKernel(NamedTuple):
    path: FastPath
    skip_reason: Callable[[Sequence[Tensor], AttentionOptions], str | None]
    forward: Callable[[Sequence[Tensor], AttentionOptions], Results]
    backward: Callable[[Tensor, Sequence[Tensor], Sequence[Tensor], AttentionOptions], list[Tensor]]


# --- Flash attention ---


def _flash_skip_reason(qkv: Sequence[Tensor], options: AttentionOptions) -> str | None:
    if qkv[0].dtype.itemsize != 2:
        return "the model's attention isn't in bf16 or fp16"
    if _flash_head_dim(qkv) > (192 if options.dropout else MAX_FLASH_HEAD_DIM):
        return f"the model's heads are wider than {MAX_FLASH_HEAD_DIM}, or than 192 with dropout"
    return _beyond_all_kernels(options)


def _flash_forward(qkv: Sequence[Tensor], options: AttentionOptions) -> Results:
    padded = [_resized(each, _flash_head_dim(qkv)) for each in qkv]
    output, logsumexp, rng_state = compat.flash_forward(padded, *_flash_arguments(len(qkv[0]), options))
    return _resized(output, qkv[2].shape[-1]), logsumexp, rng_state


def _flash_backward(
    grad_output: Tensor, results: Sequence[Tensor], qkv: Sequence[Tensor], options: AttentionOptions
) -> list[Tensor]:
    grad_output, output, *padded = (_resized(each, _flash_head_dim(qkv)) for each in (grad_output, results[0], *qkv))
    grads = compat.flash_backward(grad_output, [output, *results[1:]], padded, *_flash_arguments(len(output), options))
    return [_resized(grad, states.shape[-1]) for grad, states in zip(grads, qkv, strict=True)]


def _flash_head_dim(qkv: Sequence[Tensor]) -> int:
    """The kernel has one width for all three, and latent attention's values are narrower than its keys."""
    return max(map(_aligned_head_dim, qkv))


def _flash_arguments(num_queries: int, options: AttentionOptions) -> tuple[Any, ...]:
    """Where a sequence has more keys than queries, the kernel aligns their ends."""
    of_keys, prefix, (first, *others) = options.cu_seqlens, options.bounds[-1] - num_queries, options.lengths
    of_queries = (of_keys - prefix).clamp_(min=0) if prefix else of_keys
    longest = max([first - prefix, *others])
    if options.queries:
        of_queries, longest = options.queries[0], max(stop - start for start, stop in pairwise(options.queries[1]))
    # Flash attention takes a length of 1 for decoding.
    sizes = of_queries, of_keys, max(2, longest), max(2, first, *others)
    return sizes, options.scale, options.window, options.dropout


# --- cuDNN ---


def _cudnn_skip_reason(qkv: Sequence[Tensor], options: AttentionOptions) -> str | None:
    query, (length, *other_lengths) = qkv[0], {*options.lengths}
    is_uniform = not other_lengths and length % CUDNN_MULTIPLE == 0
    if not _is_hopper_or_later(query.device):
        return "it is the faster only on NVIDIA's GPUs from Hopper on"
    if len(qkv[1]) > len(query):
        return _AFTER_PREFIX
    if options.queries:
        return "rows share prefixes, so keys outnumber the queries"
    if query.shape[-1] not in _CUDNN_HEAD_DIMS:
        return f"the model's heads are {query.shape[-1]} wide, and it takes 64 or 128"
    if query.shape[-1] != qkv[2].shape[-1]:
        return "the model's keys and values differ in width"
    if options.dropout:
        return "the model's attention has dropout"
    if torch.are_deterministic_algorithms_enabled():
        return "torch is set to use deterministic algorithms"
    if options.window is not None and options.window < (length if is_uniform else CUDNN_MULTIPLE):
        return f"the model's attention has a window of {options.window} tokens"
    if not is_uniform:
        return f"no micro-batch has rows of one length that is a multiple of {CUDNN_MULTIPLE}"
    return _flash_skip_reason(qkv, options)


@cache
def _is_hopper_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None and torch.cuda.get_device_capability(device)[0] >= 9


def _cudnn_forward(qkv: Sequence[Tensor], options: AttentionOptions) -> Results:
    output, logsumexp = compat.cudnn_forward([_to_bhld(each, options.bounds[1]) for each in qkv], options.scale)
    return _to_thd(output), _to_ht(logsumexp.view(output.shape[:3])), output.new_empty(2, dtype=torch.uint64)


def _cudnn_backward(
    grad_output: Tensor, results: Sequence[Tensor], qkv: Sequence[Tensor], options: AttentionOptions
) -> list[Tensor]:
    length = options.bounds[1]
    grad_output, output, *qkv = (_to_bhld(each, length) for each in (grad_output, results[0], *qkv))
    logsumexp = _to_bhl(results[1], length).flatten().view(*output.shape[:3], 1)
    return [*map(_to_thd, compat.cudnn_backward(grad_output, output, logsumexp, qkv, options.scale))]


# --- Memory-efficient attention, for wide heads, fp32 and GPUs before Ampere ---
#
# It is called by name, since SDPA would silently write out all scores for some inputs, such as grouped queries. Its
# variable-length form isn't used, whose backward needs room for the longest sequence once for each sequence.


def _efficient_skip_reason(qkv: Sequence[Tensor], options: AttentionOptions) -> str | None:
    if qkv[0].dtype == torch.float64:
        return "it has no fp64"
    if len(qkv[1]) > len(qkv[0]):
        return _AFTER_PREFIX
    if options.dropout:
        return "the model's attention has dropout"
    if options.window is not None and options.window < max(options.lengths):
        return f"the model's attention has a window of {options.window} tokens"
    return _beyond_all_kernels(options)


def _efficient_forward(qkv: Sequence[Tensor], options: AttentionOptions) -> Results:
    heads, outputs, logsumexps = qkv[0].shape[1], [], []
    for span, length in _runs_of_one_length(options):
        inputs = [_efficient_input(each[span], heads, length) for each in qkv]
        output, logsumexp = compat.efficient_forward(inputs, options.scale)
        outputs.append(_to_thd(output[..., : qkv[2].shape[-1]]))
        logsumexps.append(_to_ht(logsumexp[..., :length]))
    return torch.cat(outputs), torch.cat(logsumexps, dim=1), qkv[0].new_empty(2, dtype=torch.uint64)


def _efficient_backward(
    grad_output: Tensor, results: Sequence[Tensor], qkv: Sequence[Tensor], options: AttentionOptions
) -> list[Tensor]:
    heads, grads = qkv[0].shape[1], [each.new_empty(each.shape) for each in qkv]
    for span, length in _runs_of_one_length(options):
        own_grad, output, *inputs = (
            _efficient_input(each[span], heads, length) for each in (grad_output, results[0], *qkv)
        )
        padding = (0, -length % _LOGSUMEXP_MULTIPLE)
        logsumexp = nn.functional.pad(_to_bhl(results[1][:, span], length), padding, value=torch.inf).contiguous()
        found = compat.efficient_backward(own_grad, output, logsumexp, inputs, options.scale)
        for grad, own in zip(grads, found, strict=True):
            by_group = _to_thd(own[..., : grad.shape[-1]]).unflatten(1, (grad.shape[1], -1))
            torch.sum(by_group, dim=2, out=grad[span])
    return grads


def _efficient_input(states_THD: Tensor, heads: int, length: int) -> Tensor:
    if states_THD.shape[1] < heads:
        states_THD = states_THD.repeat_interleave(heads // states_THD.shape[1], dim=1)
    return _to_bhld(_resized(states_THD, _aligned_head_dim(states_THD)), length)


def _runs_of_one_length(options: AttentionOptions) -> Iterator[tuple[slice, int]]:
    start = 0
    for length, run in groupby(options.lengths):
        end = start + sum(run)
        yield slice(start, end), length
        start = end


# --- What they share ---

CUDNN = FusedKernel(FastPath.CUDNN_ATTENTION, _cudnn_skip_reason, _cudnn_forward, _cudnn_backward)
FLASH = FusedKernel(FastPath.FLASH_ATTENTION, _flash_skip_reason, _flash_forward, _flash_backward)
EFFICIENT = FusedKernel(FastPath.EFFICIENT_ATTENTION, _efficient_skip_reason, _efficient_forward, _efficient_backward)


def is_slower_after_prefix(itemsize: int, head_dim: int, lengths: Sequence[int]) -> bool:
    """Return whether a GPU's fastest kernel for these rows may be one that takes no more keys than queries.

    It doesn't ask which GPU, since ranks on different ones must agree.
    """
    suits_cudnn = head_dim in _CUDNN_HEAD_DIMS and len({*lengths}) == 1 and lengths[0] % CUDNN_MULTIPLE == 0
    return suits_cudnn or itemsize != 2 or head_dim > MAX_FLASH_HEAD_DIM


def _beyond_all_kernels(options: AttentionOptions) -> str | None:
    if options.mask is not None:
        return "the model's mask isn't a causal one, with or without a window or chunks"
    return "the model's attention has a soft cap" if options.softcap else None


def _aligned_head_dim(states: Tensor) -> int:
    return states.shape[-1] + -states.shape[-1] % _HEAD_DIM_MULTIPLE


def _resized(states: Tensor, head_dim: int) -> Tensor:
    """Pad heads with zeros, which change no score, or cut that padding off."""
    extra = head_dim - states.shape[-1]
    return nn.functional.pad(states, (0, extra)) if extra else states


def _to_bhld(states_THD: Tensor, length: int) -> Tensor:
    return states_THD.unflatten(0, (-1, length)).transpose(1, 2)


def _to_thd(states_BHLD: Tensor) -> Tensor:
    return states_BHLD.transpose(1, 2).flatten(0, 1).contiguous()


def _to_bhl(logsumexp_HT: Tensor, length: int) -> Tensor:
    return logsumexp_HT.unflatten(1, (-1, length)).transpose(0, 1)


def _to_ht(logsumexp_BHL: Tensor) -> Tensor:
    return logsumexp_BHL.transpose(0, 1).flatten(1).contiguous()

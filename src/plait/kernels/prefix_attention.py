"""Attention for sequences that go on from a prefix which lies in an earlier sequence of the micro-batch.

Each sequence gets a copy of its prefix's keys and values before its own, so windows need nothing further. The copies
live only for one call of a kernel, and no call has more keys than the micro-batch has tokens. Tensors are
`[tokens, heads, head_dim]`.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait import compat
from plait.kernels.blockwise_attention import AttentionOptions, Results
from plait.kernels.uploads import upload


class SeenKeys(NamedTuple):
    """The keys that the sequences see. These are tensors, so that a compiled block takes any."""

    indices: Tensor
    """Each sequence's prefix and then its own tokens."""
    cu_seqlens: Tensor
    host_cu_seqlens: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], prefixes: Sequence[range], device: torch.device) -> "SeenKeys":
        """`prefixes` has the flat indices of the earlier tokens that each sequence sees."""
        starts, sizes = accumulate(lengths, initial=0), [n + len(own) for n, own in zip(lengths, prefixes, strict=True)]
        parts = [
            part
            for start, length, own in zip(starts, lengths, prefixes, strict=False)
            for part in (np.arange(own.start, own.stop), np.arange(start, start + length))
        ]
        bounds = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device="cpu")
        keys = cls(upload(np.concatenate(parts), device), upload(bounds.clone(), device), bounds)
        for tensor in keys:
            compat.mark_dynamic(tensor, dim=0)
        return keys

    def widen(self, options: AttentionOptions) -> AttentionOptions:
        """Turn the options of the sequences alone into those of the sequences with their prefixes."""
        queries = options.cu_seqlens, options.bounds
        return options._replace(cu_seqlens=self.cu_seqlens, bounds=self.host_cu_seqlens.tolist(), queries=queries)


class _Call(NamedTuple):
    queries: slice
    keys: Tensor
    options: AttentionOptions
    places: Tensor | None
    """Where the queries lie among the keys, if the kernel needs one for each key. The others are zeros."""

    def by_query(self, values: Tensor) -> Tensor:
        own = values[self.queries]
        if self.places is None:
            return own
        return own.new_zeros(len(self.keys), *own.shape[1:]).index_copy_(0, self.places, own)

    def inputs(self, qkv: Sequence[Tensor]) -> list[Tensor]:
        return [self.by_query(qkv[0]), *(each.index_select(0, self.keys) for each in qkv[1:])]

    def real(self, values: Tensor) -> Tensor:
        return values if self.places is None else values.index_select(0, self.places)


class PrefixKernel(NamedTuple):
    """Wraps a kernel, and has its signatures. It takes the options that `SeenKeys.widen` gives."""

    keys: Tensor
    inner_forward: Callable[[Sequence[Tensor], AttentionOptions], Results]
    inner_backward: Callable[[Tensor, Sequence[Tensor], Sequence[Tensor], AttentionOptions], list[Tensor]]
    takes_fewer_queries: bool

    def forward(self, qkv: Sequence[Tensor], options: AttentionOptions) -> Results:
        outputs, logsumexps = [], []
        for call in self._calls(options):
            output, logsumexp, rng_state = self.inner_forward(call.inputs(qkv), call.options)
            outputs.append(call.real(output))
            logsumexps.append(call.real(logsumexp.T).T)
        return torch.cat(outputs), torch.cat(logsumexps, dim=1).contiguous(), rng_state

    def backward(
        self, grad_output: Tensor, results: Sequence[Tensor], qkv: Sequence[Tensor], options: AttentionOptions
    ) -> list[Tensor]:
        output, logsumexp, rng_state = results
        grad_query = qkv[0].new_empty(qkv[0].shape)
        sums = [each.new_zeros(each.shape, dtype=logsumexp.dtype) for each in qkv[1:]]
        for call in self._calls(options):
            own_results = call.by_query(output), call.by_query(logsumexp.T).T.contiguous(), rng_state
            found = self.inner_backward(call.by_query(grad_output), own_results, call.inputs(qkv), call.options)
            grad_query[call.queries] = call.real(found.pop(0))
            for total in sums:
                _add_rows(total, call.keys, found.pop(0).to(total.dtype))
        return [grad_query, *(total.to(each.dtype) for total, each in zip(sums, qkv[1:], strict=True))]

    def _calls(self, options: AttentionOptions) -> Iterator[_Call]:
        assert options.queries is not None and not options.dropout
        (cu_queries, of_queries), of_keys, first = options.queries, options.bounds, 0
        while first < len(of_keys) - 1:
            last = bisect_right(of_keys, of_keys[first] + of_queries[-1]) - 1
            keys, queries = (
                (on_device[first : last + 1] - on_host[first], [n - on_host[first] for n in on_host[first : last + 1]])
                for on_device, on_host in ((options.cu_seqlens, of_keys), (cu_queries, of_queries))
            )
            own, places = options._replace(cu_seqlens=keys[0], bounds=keys[1], queries=queries), None
            if not self.takes_fewer_queries:
                own, places = own._replace(queries=None), torch.arange(queries[1][-1], device=cu_queries.device)
                places += (keys[0] - queries[0])[torch.bucketize(places.int(), queries[0], right=True)]
            span = slice(of_queries[first], of_queries[last])
            yield _Call(span, self.keys[of_keys[first] : of_keys[last]], own, places)
            first = last


def _add_rows(total: Tensor, indices: Tensor, rows: Tensor) -> None:
    """Each device gets the function that adds repeated indices in a fixed order there."""
    if total.is_cpu:
        total.index_add_(0, indices, rows)
    else:
        total.index_put_((indices,), rows, accumulate=True)

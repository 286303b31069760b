"""A preallocated KV cache that holds each prompt once, and attention over it behind transformers' interface.

A prompt's keys and values lie in one slot, and those that a row has generated in another. A decode step batches the
queries of a prompt's rows against that prompt, and takes one softmax over both parts (cascade attention). The cache
stores what attention is given, so it needs to know nothing of how a model makes or shares its keys.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache

from plait.kernels.attention import VARLEN_ATTENTION
from plait.kernels.fp64 import at_least_fp32
from plait.kernels.uploads import upload

SLOT_ATTENTION = "plait_slots"
"""The name of this `attn_implementation`. Outside a decode step it is varlen attention."""
CACHED_MICRO_BATCHES = 8
"""A token's keys and values take about a twelfth of what training keeps for it."""


class CacheShape(NamedTuple):
    """The most that a cache holds at a time."""

    prompts: int
    prompt_length: int
    rows: int
    rows_per_prompt: int
    new_tokens: int


class Slots:
    """The keys and values of each call of attention in turn, as `[slots, heads, length, head_dim]`.

    Masked tokens still get multiplied, so a slot in use has zeros there, and no NaN of padding or of an earlier row.
    """

    def __init__(self, like: Sequence[Tensor], slots: int, length: int) -> None:
        alike = defaultdict(list)
        for index, states in enumerate(like):
            alike[index % 2 == 0, states.shape[1], states.shape[3], states.dtype].append(index)
        self.length, self.states = length, list(like)
        self._stacks: list[Tensor] = []
        """Layers of one shape share a tensor, so that one kernel moves a slot in all of them."""
        for (is_key, heads, size, _), indices in alike.items():
            # Keys multiply fastest if they lie transposed.
            last = (size, length) if is_key else (length, size)
            stack = like[indices[0]].new_zeros((len(indices), slots, heads, *last))
            self._stacks.append(stack.mT if is_key else stack)
            for index, states in zip(indices, self._stacks[-1], strict=True):
                self.states[index] = states

    def move(self, sources: np.ndarray, targets: np.ndarray, tokens: slice) -> None:
        if len(sources) and self._stacks:
            source, target = upload(np.stack([sources, targets]), self._stacks[0].device)
            for stack in self._stacks:
                stack[:, target, :, tokens] = stack[:, source, :, tokens]

    def clear(self, slots: np.ndarray, tokens: slice) -> None:
        if len(slots) and self._stacks:
            index = upload(slots, self._stacks[0].device)
            for stack in self._stacks:
                stack[..., tokens, :].index_fill_(1, index, 0)

    def keep_last(self, first: int, lengths: np.ndarray) -> None:
        """Clear all but the last `lengths` tokens of the slots from `first` on."""
        if self._stacks:
            is_padding = upload(np.arange(self.length) < self.length - lengths[:, None], self._stacks[0].device)
            for stack in self._stacks:
                stack[:, first : first + len(lengths)].masked_fill_(is_padding[:, None, :, None], 0)

    def grown(self, slots: int, length: int) -> "Slots":
        longer = Slots(self.states, slots, length)
        for old, new in zip(self._stacks, longer._stacks, strict=True):
            new[..., : self.length, :] = old
        return longer


class KVCache:
    """One stage's cache. Prompts end at the end of their slots, and a row's own tokens begin at the start of its."""

    def __init__(self, shape: CacheShape, like: Sequence[Tensor], length: int) -> None:
        self.prompts = Slots(like, shape.prompts, shape.prompt_length)
        self.rows = Slots(like, shape.rows, length)

    def store_prompts(self, first: int, states: Sequence[Tensor], lengths: np.ndarray) -> None:
        """`states` are those of prompts that are padded on the left, and go to the slots from `first` on."""
        for slots, own in zip(self.prompts.states, states, strict=True):
            slots[first : first + len(own), :, -own.shape[2] :] = own
        self.prompts.keep_last(first, lengths)


@dataclass
class DecodeStep:
    """Where a step finds the earlier tokens of its rows, which have the first slots. All tensors are on the device."""

    cache: KVCache
    lengths: Tensor
    """How many tokens each row has in its own slot."""
    prompt_lengths: Tensor
    prompt_slots: Tensor
    places: Tensor
    """Each row's index among the rows of its prompt."""
    members: Tensor
    """The inverse, `[prompts, places]`. A place without a row may name any."""
    prompt_width: int
    width: int
    """So many tokens of the prompts' slots and of the rows' slots are read."""
    _calls: int = 0
    _orders: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def bias(self, mask_function: Callable[..., Tensor], dtype: torch.dtype) -> Tensor:
        """Evaluate the model's own rule at each token's position, which gives windows and chunks."""
        starts, device = self.prompt_lengths[:, None], self.lengths.device
        keys = starts + torch.arange(-self.prompt_width, self.width, device=device)
        rows = torch.arange(len(starts), device=device)[:, None]
        sees = mask_function(rows, rows[:1], starts + self.lengths[:, None], keys) & (keys >= 0)
        return torch.full_like(keys, -torch.inf, dtype=at_least_fp32(dtype)).masked_fill_(sees, 0)[:, None, None]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, options: dict[str, Any]) -> Tensor:
        """Store the new tokens' keys and values, and return the output as `[rows, 1, heads, head_dim]`."""
        (rows, heads, _, size), kv_heads = query.shape, key.shape[1]
        repeats, (prompts, places) = heads // kv_heads, self.members.shape
        layer, self._calls = slice(2 * self._calls, 2 * self._calls + 2), self._calls + 1
        own = [states[:rows, :, : self.width] for states in self.cache.rows.states[layer]]
        for states, new in zip(own, (key, value), strict=True):
            states.scatter_(2, self.lengths.view(-1, 1, 1, 1).expand_as(new), new)
        keys, values = (states.flatten(0, 1) for states in own)
        prompt_keys, prompt_values = (
            states[:prompts, :, -self.prompt_width :].flatten(0, 1) for states in self.cache.prompts.states[layer]
        )
        by_prompt, by_row = self._order(kv_heads)

        def with_prompts(multiply: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor) -> Tensor:
            product = multiply(left.index_select(0, by_prompt).view(len(right), places * repeats, -1), right)
            return product.view(len(by_prompt), repeats, -1).index_select(0, by_row)

        queries, scale = query.reshape(rows * kv_heads, repeats, size), options.get("scaling") or size**-0.5
        scores = torch.cat([with_prompts(_scores, queries, prompt_keys.mT), _scores(queries, keys.mT)], dim=2)
        if softcap := options.get("softcap"):
            scores, scale = scores.mul_(scale / softcap).tanh_(), softcap
        scores = torch.add(bias, scores.view(rows, heads, 1, -1), alpha=scale)
        if (sinks := options.get("s_aux")) is not None:
            scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(rows, -1, -1, -1)], dim=3)
        probs = scores.softmax(3).to(value.dtype).view(rows * kv_heads, repeats, -1)
        output = with_prompts(torch.bmm, probs[..., : self.prompt_width], prompt_values)
        return output.baddbmm_(probs.narrow(2, self.prompt_width, self.width), values).view(rows, 1, heads, -1)

    def _order(self, kv_heads: int) -> tuple[Tensor, Tensor]:
        """Return the indices that take `[rows, heads]` to `[prompts, heads, places]`, and those that lead back."""
        if kv_heads not in self._orders:
            heads, places = torch.arange(kv_heads, device=self.places.device), self.members.shape[1]
            by_prompt = heads[:, None].add(self.members[:, None], alpha=kv_heads)
            by_row = self.places[:, None].add(heads.add(self.prompt_slots[:, None], alpha=kv_heads), alpha=places)
            self._orders[kv_heads] = by_prompt.flatten(), by_row.flatten()
        return self._orders[kv_heads]


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Multiply into at least fp32, as flash attention does. Some models' scores are too large for 16 bits."""
    dtype = at_least_fp32(queries.dtype)
    if queries.dtype != dtype and queries.is_cuda:
        return torch.bmm(queries, keys, out_dtype=dtype)
    return torch.bmm(queries.to(dtype), keys.to(dtype))


_pass: ContextVar[DecodeStep | list[Tensor] | None] = ContextVar("slot_attention", default=None)


@contextmanager
def attending(to: DecodeStep | list[Tensor]) -> Iterator[None]:
    """Surround the forward pass of a decode step, or that of a prefill, whose keys and values go into the list."""
    token = _pass.set(to)
    try:
        yield
    finally:
        _pass.reset(token)


class PassThroughCache(Cache):
    """What the model gets in a decode step. It keeps nothing, so a model that has other state fails the probe."""

    def __init__(self) -> None:
        super().__init__(layers=[])

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Rows have no common length. With one far from the truth, a model that computes with it fails the probe."""
        return 2**16


def _make_mask(**options: Any) -> Any:
    if not isinstance(step := _pass.get(), DecodeStep):
        return AttentionMaskInterface()[VARLEN_ATTENTION](**options)
    if options.get("use_vmap"):
        raise NotImplementedError("A decode step takes no mask that is evaluated one token at a time.")
    # Some wrappers also make a mask when only their LM head runs, which has all rows in one sequence.
    return step.bias(options["mask_function"], options["dtype"]) if options["q_length"] == 1 else None


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if not isinstance(current := _pass.get(), DecodeStep):
        if current is not None:
            current += [key, value]
        return AttentionInterface()[VARLEN_ATTENTION](module, query, key, value, attention_mask, **options)
    return current.attend(query, key, value, attention_mask, options), None


AttentionInterface.register(SLOT_ATTENTION, _attention)
AttentionMaskInterface.register(SLOT_ATTENTION, _make_mask)

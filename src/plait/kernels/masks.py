"""Reading transformers' mask functions, which it nests as closures, so that kernels can do without their values."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np

_CAUSAL, _WINDOW, _BLOCKS = "causal_mask_function", "sliding_window_overlay", "blockwise_overlay"
_CAUSAL_RULES = {_CAUSAL, "and_masks", "packed_sequence_mask_function", "remap_positions_for_packed_sequence"}
"""The parts that leave each sequence with a plain causal mask."""


def rules_beyond_causal(mask_function: Any) -> set[str]:
    return set(map(_name, _nested(mask_function))) - _CAUSAL_RULES


class TwoWayMask(NamedTuple):
    """A causal mask under which a token also sees the later tokens of its block, such as an image."""

    window: int | None
    blocks: list[np.ndarray]
    """The flat indices of each block's tokens, if it has several."""


def read_two_way_mask(mask_function: Any, lengths: Sequence[int]) -> TwoWayMask | None:
    """Return the mask in that form, if it has it. This waits for the device, which has the blocks' numbers."""
    if rules_beyond_causal(mask_function) - {_WINDOW} != {"or_masks", _BLOCKS}:
        return None
    held = {
        rule: [_held(own)[0] for own in _nested(mask_function) if _name(own) == rule] for rule in (_BLOCKS, _WINDOW)
    }
    (numbers, *more), windows = held[_BLOCKS], held[_WINDOW]
    if more or windows[1:] or numbers.numel() != sum(lengths):
        return None
    blocks, window = _blocks(numbers.cpu().numpy().ravel(), lengths), next(iter(windows), None)
    outgrows_window = window is not None and any(own[-1] - own[0] >= window for own in blocks)
    for is_earlier, is_near, shares_block in product((False, True), repeat=3):
        is_possible = is_near or (window is not None and is_earlier and (outgrows_window or not shares_block))
        facts = {_CAUSAL: is_earlier, _WINDOW: is_near, _BLOCKS: shares_block}
        if is_possible and _sees(mask_function, facts) != (is_near and (is_earlier or shares_block)):
            return None
    return TwoWayMask(window, blocks)


def _blocks(numbers: np.ndarray, lengths: Sequence[int]) -> list[np.ndarray]:
    """A token outside all blocks has a negative number. Two sequences share no block, whatever their numbers."""
    tokens = np.flatnonzero(numbers >= 0)
    keys = np.repeat(np.arange(len(lengths)), lengths)[tokens] * (int(numbers.max()) + 1) + numbers[tokens]
    order = np.argsort(keys, kind="stable")
    return [own for own in np.split(tokens[order], 1 + np.flatnonzero(np.diff(keys[order]))) if len(own) > 1]


def _sees(mask_function: Any, facts: Mapping[str, bool]) -> bool:
    """Evaluate a mask for a query and a key of one sequence, given what each of its rules says about them."""
    if (name := _name(mask_function)) in facts:
        return facts[name]
    return (any if name == "or_masks" else all)(_sees(part, facts) for part in _parts(mask_function))


def _name(function: Any) -> str:
    name: str = getattr(function, "__qualname__", "")
    return name.partition(".")[0]


def _held(function: Any) -> list[Any]:
    return [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]


def _parts(function: Any) -> Iterator[Any]:
    return filter(callable, chain.from_iterable(own if isinstance(own, tuple) else [own] for own in _held(function)))


def _nested(function: Any) -> Iterator[Any]:
    yield function
    for part in _parts(function):
        yield from _nested(part)

"""Finding the modules that need whole sequences, by running each again on only some of its tokens."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from plait import compat
from plait.kernels.attention import VARLEN_ATTENTION, packed_lengths
from plait.kernels.fp64 import force_fp64
from plait.kernels.lm_head import overriding
from plait.models.tiny import random_tokens
from plait.models.vision import set_attention
from plait.names import enclosing, is_inside
from plait.resolve.probe.cache import note_trial_error
from plait.resolve.probe.runner import ParityRunner

_LENGTH = 19
"""It crosses the tiny model's thresholds, and is a prime that no other dimension has."""
_KEPT = (3, 4, 5, 6, 12, 13, 17)
_LONG_ROW = 2**15


@dataclass(frozen=True)
class TokenMixing:
    mixers: list[str] = field(default_factory=list)
    """The innermost modules in blocks whose result for a token depends on other tokens, or on the token's index."""
    token_dim: int = -2
    """Where the tokens are in a block's input."""


@dataclass(frozen=True)
class _Call:
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    output: Any

    @property
    def maps_tokens(self) -> bool:
        """Whether its first input and its first output have a row of features for each token."""
        firsts = [compat.tensors_in(side)[:1] for side in (self.inputs, self.output)]
        return all(first and first[0].shape[:-1] == (1, _LENGTH) for first in firsts)


@torch.no_grad()
def find_token_mixing(runner: ParityRunner, exchanges_attention: bool) -> TokenMixing:
    """With `exchanges_attention`, what goes through transformers' attention interface doesn't count as mixing."""
    tiny = runner.tiny
    modules = {name: module for name, module in tiny.named_modules() if enclosing(name, runner.blocks)}
    with force_fp64(runner.dtype), _without_attention(tiny) if exchanges_attention else nullcontext():
        try:
            calls = _record_calls(tiny, modules)
        except Exception as error:  # the trial of the whole model will fail too, and say why
            note_trial_error(error)
            return TokenMixing()
        mixers: list[str] = []
        for name, call in calls.items():
            inner = [own for own in mixers if is_inside(own, name)]
            is_candidate = name not in runner.blocks and call.maps_tokens
            if is_candidate and not _is_per_token(runner, modules[name], call, {modules[n]: calls[n] for n in inner}):
                mixers = [own for own in mixers if own not in inner] + [name]
    shapes = [compat.tensors_in(calls[name].inputs)[0].shape for name in runner.blocks if name in calls]
    return TokenMixing(mixers, next((own.index(_LENGTH) - len(own) for own in shapes if _LENGTH in own), -2))


@torch.no_grad()
def find_distant_mixer(runner: ParityRunner, names: Collection[str]) -> str | None:
    """Return a module that works on each token alone in the tiny model's short rows, but not in a long one.

    The tiny model's own thresholds are shrunk. Those in a user's replacement can't be.
    """
    if not (modules := {name: runner.modules[name] for name in names if name in runner.modules}):
        return None
    long_row = torch.randint(_LENGTH, (_LONG_ROW,), device="cpu").tolist()
    with force_fp64(runner.dtype):
        for name, call in _record_calls(runner.tiny, modules).items():
            has_mask = any(tensor.shape.count(_LENGTH) > 1 for tensor in compat.tensors_in(call.inputs))
            is_tokenwise = partial(_is_per_token, runner, modules[name], call, {})
            if call.maps_tokens and not has_mask and is_tokenwise() and not is_tokenwise(long_row):
                return name
    return None


@contextmanager
def _without_attention(tiny: nn.Module) -> Iterator[None]:
    set_attention(tiny, VARLEN_ATTENTION)
    try:
        with packed_lengths([[_LENGTH]], _attend_to_itself):
            yield
    finally:
        set_attention(tiny, "eager")


def _attend_to_itself(attention: Any, qkv_BSHD: list[Tensor], sinks: Tensor | None) -> Tensor:
    """Stands in for attention. It mixes no tokens, and passes on any change of its inputs."""
    query, key, value = (each.repeat_interleave(qkv_BSHD[0].shape[2] // each.shape[2], dim=2) for each in qkv_BSHD)
    return value * (query * key).sum(-1, keepdim=True).tanh()


def _record_calls(tiny: nn.Module, modules: Mapping[str, nn.Module]) -> dict[str, _Call]:
    """Return each module's first call, inner modules first. Models write into tensors, so these are copies."""
    inputs: dict[str, Any] = {}
    calls: dict[str, _Call] = {}

    def enter(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        inputs[name] = compat.with_copies((args, kwargs), lambda tensor: True)

    def leave(name: str, _: nn.Module, args: Any, output: Any) -> None:
        calls.setdefault(name, _Call(inputs[name], compat.with_copies(output, lambda tensor: True)))

    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
            stack.enter_context(module.register_forward_hook(partial(leave, name)))
        tiny(input_ids=random_tokens(tiny, (1, _LENGTH)), use_cache=False)
    return calls


def _is_per_token(
    runner: ParityRunner,
    module: nn.Module,
    call: _Call,
    inner: Mapping[nn.Module, _Call],
    tokens: Sequence[int] = _KEPT,
) -> bool:
    """The `inner` modules give what they gave on the whole sequence, as they will once they are gathered."""
    args, kwargs = _kept_tokens(call.inputs, tokens)
    try:
        with ExitStack() as stack:
            for mixer, own in inner.items():
                stack.enter_context(overriding(mixer, partial(_recorded_output, own)))
            actual = compat.tensors_in(module(*args, **kwargs))[0]
    except Exception as error:
        note_trial_error(error)
        return False
    expected = compat.tensors_in(_kept_tokens(call.output, tokens))[0]
    if actual.shape != expected.shape:
        return False
    return torch.equal(actual, expected) or runner.is_close(actual, expected, expected.abs().max())


def _recorded_output(call: _Call, /, *args: Any, **kwargs: Any) -> Any:
    return _kept_tokens(call.output)


def _kept_tokens(value: Any, tokens: Sequence[int] = _KEPT) -> Any:
    def select(tensor: Tensor) -> Tensor:
        for dim, size in enumerate(tensor.shape):
            tensor = tensor.index_select(dim, torch.tensor(tokens, device="cpu")) if size == _LENGTH else tensor
        return tensor

    return compat.with_copies(value, lambda tensor: True, select)

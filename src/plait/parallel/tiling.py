"""Tiling: a module that works on each token alone runs over slices of its input, and saves only that input.

Backward computes each tile again and at once goes back through it, so only one tile's activations ever exist. A module
is tiled inside its hooks, and so between the collectives of tensor parallel and after FSDP has gathered its weights.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import get_device_states, set_device_states

from plait.kernels.fp64 import at_least_fp32, force_fp64
from plait.kernels.override import Forward, wrap_forward
from plait.parallel.linear import save_ahead, without_deferring
from plait.parallel.tensor.layers import shadow_parameters


def tile_modules(modules: Iterable[nn.Module], tokens: int, dtype: torch.dtype) -> None:
    """Make each module run on at most `tokens` at once. `dtype` is what the model's casts to fp32 become."""
    for module in modules:
        wrapper = partial(_tiled, module, tokens, dtype)
        if dispatcher := getattr(module, "dispatcher", None):  # ranks differ in tokens, so only between the all-to-alls
            dispatcher.run_received = wrapper(dispatcher.run_received)
        else:
            wrap_forward(module, wrapper)


def _tiled(module: nn.Module, tokens: int, dtype: torch.dtype, forward: Forward) -> Forward:
    def tiled(*args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        inputs = [value for value in values if isinstance(value, Tensor)]
        dim, spans = _plan_tiles(inputs, tokens)
        if len(spans) < 2:
            return forward(*args, **kwargs)
        # The call must not hold the inputs, which activation checkpointing has to be able to free.
        template, keywords = [_TILE if isinstance(value, Tensor) else value for value in values], list(kwargs)
        call = partial(_call_on, forward, template, keywords)
        return _Tiles(module, call, dim, spans, dtype).run(inputs)

    return tiled


_TILE = object()


def _call_on(forward: Forward, template: list[Any], keywords: list[str], tiles: Sequence[Tensor]) -> Tensor:
    remaining = iter(tiles)
    values = [next(remaining) if value is _TILE else value for value in template]
    positional = len(values) - len(keywords)
    output: Tensor = forward(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))
    return output


def _plan_tiles(inputs: list[Tensor], tokens: int) -> tuple[int, list[range]]:
    """Return the dimension to slice, and nearly equal spans of it. There are none unless all inputs have it."""
    if not inputs or (first := inputs[0]).ndim < 2 or not first.numel():
        return 0, []
    # Heads may have been transposed before the tokens, but still lie inside them in memory.
    sequence = max(range(1, first.ndim - 1), key=lambda dim: (first.stride(dim), first.shape[dim]), default=0)
    dim, other = (sequence, 0) if first.shape[sequence] >= len(first) else (0, sequence)
    if any(each.shape[: sequence + 1] != first.shape[: sequence + 1] for each in inputs):
        return 0, []
    size, most = first.shape[dim], max(1, tokens // (first.shape[other] if sequence else 1))
    count = -(-size // most)
    return dim, [range(*pair) for pair in pairwise(size * index // count for index in range(count + 1))]


@dataclass
class _Tiles:
    """One call of a module, tile by tile."""

    module: nn.Module
    call: Callable[[Sequence[Tensor]], Tensor]
    dim: int
    spans: list[range]
    dtype: torch.dtype
    scaled_names: list[str] = field(init=False)

    def run(self, inputs: list[Tensor]) -> Tensor:
        # Around the experts' dispatcher, tensor parallel hides some parameters behind scaled ones until it returns.
        own = vars(self.module)
        self.scaled_names = [name for name, _ in self.module.named_parameters(recurse=False) if name in own]
        scaled = [own[name] for name in self.scaled_names]
        weights = [each for name, each in self.module.named_parameters() if each.requires_grad and name not in own]
        if not (torch.is_grad_enabled() and any(each.requires_grad for each in [*inputs, *scaled, *weights])):
            return self.forward(inputs)
        saved = save_ahead(*inputs, *scaled)
        return _TiledFunction.apply(self, len(inputs), saved, *inputs, *scaled, *weights)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        first, output = inputs[0], None
        for span in self.spans:
            tile = self.call(self._slices(inputs, span)).detach()
            if output is None:
                shape = (*tile.shape[: self.dim], first.shape[self.dim], *tile.shape[self.dim + 1 :])
                output = torch.empty_like(first, dtype=tile.dtype) if shape == first.shape else tile.new_empty(shape)
            self._narrow(output, span).copy_(tile)
        assert output is not None
        return output

    def backward(
        self, grad_output: Tensor, inputs: Sequence[Tensor], scaled: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """Return the gradient of each of these tensors, or `None` for one that needs none or isn't used."""
        shared = [*scaled, *weights]
        grad_inputs: list[Tensor | None] = [None] * len(inputs)
        sums: list[Tensor | None] = [None] * len(shared)
        for span in self.spans:
            tiles = self._slices(inputs, span)
            with torch.enable_grad(), self._as_in_forward(scaled):
                output = self.call(tiles)
            for index, grad in _gradients(output, [*tiles, *shared], self._narrow(grad_output, span)):
                if index < len(inputs):
                    if (whole := grad_inputs[index]) is None:
                        whole = grad_inputs[index] = torch.zeros_like(inputs[index])
                    self._narrow(whole, span).copy_(grad)
                elif (total := sums[index - len(inputs)]) is None:
                    sums[index - len(inputs)] = grad.to(at_least_fp32(grad.dtype), copy=True)
                else:
                    total.add_(grad)
        return [*grad_inputs, *sums]  # autograd rounds each sum to its weight's dtype

    @contextmanager
    def _as_in_forward(self, scaled: Sequence[Tensor]) -> Iterator[None]:
        tensors = dict(zip(self.scaled_names, scaled, strict=True))
        # Zero-bubble's deferred weight gradients would keep every tile's activations.
        with force_fp64(self.dtype), without_deferring(self.module), shadow_parameters(self.module, tensors):
            yield

    def _slices(self, inputs: Sequence[Tensor], span: range) -> list[Tensor]:
        return [self._narrow(each.detach(), span).contiguous().requires_grad_(each.requires_grad) for each in inputs]

    def _narrow(self, tensor: Tensor, span: range) -> Tensor:
        return tensor.narrow(self.dim, span.start, len(span))


def _gradients(output: Tensor, tensors: list[Tensor], grad_output: Tensor) -> list[tuple[int, Tensor]]:
    """Return the gradients of the tensors that get one, each with its tensor's index."""
    wanted = [index for index, tensor in enumerate(tensors) if tensor.requires_grad and output.requires_grad]
    if not wanted:
        return []
    grads = torch.autograd.grad(output, [tensors[index] for index in wanted], grad_output, allow_unused=True)
    return [(index, grad) for index, grad in zip(wanted, grads, strict=True) if grad is not None]


class _TiledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: _Tiles, count: int, saved: Tensor, *tensors: Tensor) -> Tensor:
        """`tensors` are `count` inputs, any scaled parameters, and the weights that train."""
        ctx.tiles, ctx.count, ctx.saved, ctx.device = tiles, count, saved.grad_fn, tensors[0].device
        ctx.weights = tensors[count + len(tiles.scaled_names) :]
        ctx.random_state = torch.get_rng_state(), *get_device_states(tensors[0])
        # With gradients on, a compiled module runs the same code as in backward. What it saves is dropped at once.
        with torch.enable_grad(), saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing):
            return tiles.forward(tensors[:count])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved.saved_tensors, ctx.needs_input_grad[3:], strict=False)
        saved = [tensor.detach().requires_grad_(needs_grad) for tensor, needs_grad in pairs]
        on_host, devices, on_devices = ctx.random_state
        with torch.random.fork_rng(devices):  # the tiles run in their first order, so dropout draws the same masks
            torch.set_rng_state(on_host)
            set_device_states(devices, on_devices, device_type=ctx.device.type)
            grads = ctx.tiles.backward(grad_output, saved[: ctx.count], saved[ctx.count :], ctx.weights)
        return None, None, None, *grads

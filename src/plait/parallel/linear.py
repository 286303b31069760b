"""The one owner of a linear layer's forward, which splits it into its three GEMMs: fprop, dgrad and wgrad.

A transform that changes how a linear layer computes never patches the layer. It gets the layer's `LinearForward` from
`linear_forward` and sets one field, so such transforms combine in any order. Other layers keep their own forward.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.function import once_differentiable

from plait.cpu import onednn
from plait.distributed.comm import with_adjoint
from plait.kernels.lm_head import overriding
from plait.kernels.override import has_user_forward, replace_forward
from plait.kernels.quantized import QuantizedWeight
from plait.models import linear
from plait.models.lora_layers import LoraAdapter, get_lora_adapter


class LinearImpl:
    """The three GEMMs of `y = x @ w`, on one rank. T counts tokens, M input features and N output features."""

    def fprop(self, x_TM: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        """Return the output."""
        return onednn.matmul(x_TM, w_MN)

    def dgrad(self, y_TN: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        """Return the input's gradient, given the output's."""
        return onednn.matmul(y_TN, w_MN.T)

    def wgrad(self, x_TM: torch.Tensor, y_TN: torch.Tensor) -> torch.Tensor:
        """Return the weight's gradient, given the input and the output's gradient."""
        return onednn.matmul_transposed(x_TM, y_TN)

    def reduce_partial(self, partial: torch.Tensor) -> torch.Tensor:
        """Turn another product with this rank's share of `x` into the full one, for the tokens of its share of `y`."""
        return partial


@dataclass(frozen=True)
class TransposedImpl(LinearImpl):
    """Multiplies by the transpose of a weight that is sharded as `inner` expects, as a tied head has to."""

    inner: LinearImpl

    def fprop(self, x_TM: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        return self.inner.dgrad(x_TM, w_MN.T)

    def dgrad(self, y_TN: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        return self.inner.fprop(y_TN, w_MN.T)

    def wgrad(self, x_TM: torch.Tensor, y_TN: torch.Tensor) -> torch.Tensor:
        return self.inner.wgrad(y_TN, x_TM).T

    def reduce_partial(self, partial: torch.Tensor) -> torch.Tensor:
        return self.inner.reduce_partial(partial)


class DeferredWeightGrad(NamedTuple):
    """The operands of a wgrad that has yet to run. The weight's values aren't among them, so ZeRO-3 gathers nothing."""

    owner: "LinearForward"
    weight: torch.Tensor
    input: torch.Tensor
    grad_output: torch.Tensor

    def gradient(self) -> torch.Tensor:
        return self.owner.wgrad(self.input, self.grad_output)


class WgradPlaceholders(NamedTuple):
    """Tensors without values. Their gradients carry a wgrad's operands to the function that has made them."""

    input: torch.Tensor
    grad_output: torch.Tensor


class LinearForward:
    """The forward of one `nn.Linear` or `Conv1D`, with a field for each thing that a transform can change."""

    def __init__(self, layer: Any) -> None:
        self.impl = LinearImpl()
        """2D and 3D tensor parallel put their distributed GEMMs here."""
        self.deferred: list[DeferredWeightGrad] | None = None
        """Under zero-bubble, backward appends to this list in place of running wgrad."""
        self.is_overlapped = False
        """Set where tensor parallel may run wgrad beside its collective: see `set_placeholders`."""
        self.skip_bias_add = False
        """Set where the activation after the layer adds the bias."""
        self.fused: Callable[[torch.Tensor], torch.Tensor] | None = None
        """Set where the output is a slice of one GEMM that several layers share."""
        self.quantized: QuantizedWeight | None = None
        """Set where the layer holds its frozen weight as codes."""
        self.adapter: LoraAdapter | None = None
        """Set where LoRA's products add into the layer's own."""
        self._placeholders: WgradPlaceholders | None = None
        self._traced_placeholders: WgradPlaceholders | None = None
        self._layer = layer
        self._is_stored_transposed = linear.output_dim(layer) == 0

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.fused is not None:
            return self.fused(input)
        bias = None if self.skip_bias_add else self._layer.bias
        if self.adapter is not None and self.adapter.is_on:
            return self._multiply_with_adapter(self.adapter, input, bias)
        return self.multiply(input, bias)

    def _multiply_with_adapter(
        self, adapter: LoraAdapter, input: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        layer = self._layer
        down, up = layer.lora_A.weight, layer.lora_B.weight
        stored = self.quantized.tensors(layer) if self.quantized else [layer.weight]
        is_frozen = not any(each is not None and each.requires_grad for each in (*stored, bias))
        if not is_frozen or input.dtype != down.dtype or _is_autocast(input):
            return adapter.add(layer, input, self.multiply(input, bias))
        weight = partial(self.quantized.dequantize, *stored) if self.quantized else lambda like: stored[0]
        dropped = layer.lora_dropout(input)
        low_rank = onednn.matmul_narrow(_flatten(dropped.detach()), down.detach().T).mul_(adapter.scale)
        frozen = _FrozenProduct(self, weight, bias, adapter.scale)
        if not torch.is_grad_enabled():
            return frozen.with_update(input, low_rank, up)
        saved = save_ahead(low_rank, dropped if down.requires_grad else None)
        own_input = None if dropped is input else dropped
        placeholders = (*_take_placeholders(layer.lora_A, input), *_take_placeholders(layer.lora_B, input))
        return _LoraFunction.apply(input, own_input, down, up, saved, low_rank, frozen, *placeholders)

    def multiply(self, input: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Return `input @ weight + bias`, with the backward that the fields ask for."""
        if self.quantized is not None:
            return _QuantizedLinearFunction.apply(input, *self.quantized.tensors(self._layer), bias, self)
        weight = self._layer.weight
        can_defer = weight.is_leaf and weight.requires_grad and not _is_autocast(input)
        deferred = self.deferred if can_defer else None
        # A checkpointed rerun may lack the placeholders, and has to save the same tensors.
        may_overlap = self.is_overlapped and can_defer and torch.is_grad_enabled()
        if deferred is None and not may_overlap and self._is_local and not onednn.can_multiply(input, weight):
            return self.fprop(input, weight, bias)  # autograd's own backward will do
        placeholders = self.take_placeholders(input.shape[:-1]) if may_overlap else (None, None)
        return _LinearFunction.apply(input, weight, bias, self, deferred, *placeholders)

    def weight_to_overlap(self) -> torch.Tensor | None:
        """Return the weight if backward runs its wgrad. Zero-bubble takes that off the critical path altogether."""
        weight = None if self.quantized is not None or self.deferred is not None else self._layer.weight
        return weight if weight is not None and weight.requires_grad else None

    def new_placeholders(self, weight: torch.Tensor, tokens: torch.Size) -> list[torch.Tensor]:
        return [weight.new_empty(()).expand(*tokens, features) for features in self._as_matrix(weight).shape]

    def set_placeholders(self, placeholders: WgradPlaceholders | None) -> WgradPlaceholders | None:
        """Have the next call leave its wgrad to their maker, and return those that were set before.

        A graph gets only those that were made in it, or it would differ from that of a checkpointed rerun.
        """
        if torch.compiler.is_compiling():
            placeholders, self._traced_placeholders = self._traced_placeholders, placeholders
        else:
            placeholders, self._placeholders = self._placeholders, placeholders
        return placeholders

    def take_placeholders(self, tokens: torch.Size) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Return the placeholders, once, unless they are for other tokens than this call's, as around a tile."""
        own = self.set_placeholders(None)
        return own if own is not None and own.input.shape[:-1] == tokens else (None, None)

    def fprop(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self._is_local:  # the bias goes into the same call, which rounds once
            return onednn.matmul(input, self._as_matrix(weight), bias)
        output = self.impl.fprop(_flatten(input), self._as_matrix(weight))
        return (output if bias is None else output.add_(bias)).reshape(*input.shape[:-1], output.shape[-1])

    def dgrad(self, grad_output: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return self.impl.dgrad(_flatten(grad_output), self._as_matrix(weight))

    def wgrad(self, input: torch.Tensor, grad_output: torch.Tensor) -> torch.Tensor:
        input, grad_output = _flatten(input.detach()), _flatten(grad_output.detach())
        if self._is_stored_transposed and self._is_local:
            return self.impl.wgrad(grad_output, input)  # in the weight's own order, which saves autograd a copy
        return self._as_matrix(self.impl.wgrad(input, grad_output))

    @property
    def is_plain(self) -> bool:
        """Whether the layer's forward is just the product with its own weight, plus its bias."""
        is_changed = self.fused or self.quantized or self.skip_bias_add or self._layer.forward != self.forward
        return self._is_local and not is_changed

    @property
    def _is_local(self) -> bool:
        return type(self.impl) is LinearImpl

    def _as_matrix(self, weight: torch.Tensor) -> torch.Tensor:
        """Convert from the stored order to `[in, out]`, or back."""
        return weight.T if self._is_stored_transposed else weight


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        owner: LinearForward,
        deferred: list[DeferredWeightGrad] | None,
        input_placeholder: torch.Tensor | None,
        grad_output_placeholder: torch.Tensor | None,
    ) -> torch.Tensor:
        ctx.weight, ctx.owner, ctx.deferred = weight, owner, deferred
        ctx.has_placeholders = input_placeholder is not None
        ctx.save_for_backward(input)
        return owner.fprop(input, weight, bias).detach()  # autograd forbids writing into a view that is returned here

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (input,) = ctx.saved_tensors
        owner: LinearForward = ctx.owner
        grad_input = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_input = owner.dgrad(grad_output, ctx.weight).reshape(input.shape)
        if ctx.deferred is not None:
            ctx.deferred.append(DeferredWeightGrad(owner, ctx.weight, _flatten(input), _flatten(grad_output)))
        elif ctx.needs_input_grad[1] and not ctx.has_placeholders:
            grad_weight = owner.wgrad(input, grad_output)
        if ctx.needs_input_grad[2]:
            grad_bias = _flatten(grad_output).sum(0)
        operands = (input, grad_output) if ctx.has_placeholders else (None, None)
        return grad_input, grad_weight, grad_bias, None, None, *operands


class _QuantizedLinearFunction(torch.autograd.Function):
    """Backward dequantizes the weight again, and needs nothing of forward."""

    @staticmethod
    def forward(
        ctx: Any, input: torch.Tensor, packed: torch.Tensor, absmax: torch.Tensor, bias: torch.Tensor | None, owner: Any
    ) -> torch.Tensor:
        ctx.packed, ctx.absmax, ctx.owner = packed, absmax, owner
        return owner.fprop(input, owner.quantized.dequantize(packed, absmax, input), bias).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_input = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_input = ctx.owner.dgrad(
                grad_output, ctx.owner.quantized.dequantize(ctx.packed, ctx.absmax, grad_output)
            )
            grad_input = grad_input.reshape(*grad_output.shape[:-1], grad_input.shape[-1])
        if ctx.needs_input_grad[3]:
            grad_bias = _flatten(grad_output).sum(0)
        return grad_input, None, None, grad_bias, None


class _FrozenProduct(NamedTuple):
    owner: LinearForward
    weight: Callable[[torch.Tensor], torch.Tensor]
    """Returns the weight, which it may have to dequantize to the dtype of its argument."""
    bias: torch.Tensor | None
    lora_scale: float

    def with_update(self, input: torch.Tensor, low_rank: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        output = self.owner.fprop(_flatten(input), self.weight(input), self.bias).addmm_(low_rank, up.T)
        return output.view(*input.shape[:-1], len(up))


class _LoraFunction(torch.autograd.Function):
    """A frozen layer with its adapter, whose products add into the output and the input's gradient in place."""

    @staticmethod
    def forward(
        ctx: Any,
        input: torch.Tensor,
        dropped: torch.Tensor | None,
        down: torch.Tensor,
        up: torch.Tensor,
        saved: torch.Tensor,
        low_rank: torch.Tensor,
        frozen: _FrozenProduct,
        *placeholders: torch.Tensor | None,
    ) -> torch.Tensor:
        ctx.hands_over = [each is not None for each in placeholders]
        ctx.down, ctx.up, ctx.saved, ctx.frozen = down, up, saved.grad_fn, frozen
        ctx.shape, ctx.has_dropout = input.shape, dropped is not None
        return frozen.with_update(input, low_rank, up).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (low_rank, dropped), frozen, grad_output = ctx.saved.saved_tensors, ctx.frozen, _flatten(grad_output)
        grad_low_rank = onednn.matmul_narrow(grad_output, ctx.up).mul_(frozen.lora_scale)
        grad_input = grad_dropped = grad_down = grad_up = None
        if ctx.needs_input_grad[0]:
            grad_input = frozen.owner.dgrad(grad_output, frozen.weight(grad_output))
            if ctx.has_dropout:
                grad_dropped = (grad_low_rank @ ctx.down).view(ctx.shape)
            else:
                grad_input.addmm_(grad_low_rank, ctx.down)
            grad_input = grad_input.view(ctx.shape)
        if ctx.needs_input_grad[2] and not ctx.hands_over[0]:
            grad_down = onednn.matmul(grad_low_rank.T, _flatten(dropped))
        # The CPU's kernels are faster with few rows than with few columns.
        if ctx.needs_input_grad[3] and not ctx.hands_over[2]:
            grad_up = onednn.matmul(low_rank.T, grad_output).T if low_rank.is_cpu else grad_output.T @ low_rank
        pairs = zip((dropped, grad_low_rank, low_rank, grad_output), ctx.hands_over, strict=True)
        operands = (each.reshape(*ctx.shape[:-1], each.shape[-1]) if is_due else None for each, is_due in pairs)
        return grad_input, grad_dropped, grad_down, grad_up, None, None, None, *operands


def _take_placeholders(layer: nn.Module, input: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    owner: LinearForward | None = vars(layer).get("linear_forward")
    return owner.take_placeholders(input.shape[:-1]) if owner else (None, None)


def save_ahead(first: torch.Tensor, *others: torch.Tensor | None) -> torch.Tensor:
    """Save tensors for the function that takes the result, which finds them in the result's `grad_fn`.

    A checkpointed block's rerun stops at the last tensor that it saves, but a function saves only once its forward has
    run. With its tensors saved beforehand, the function that ends a block isn't computed again.
    """
    anchor = first.new_empty(0, dtype=torch.float32, requires_grad=True)
    saved: torch.Tensor = _Save.apply(anchor, [None if each is None else each.detach() for each in (first, *others)])
    return saved


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensors: list[torch.Tensor | None]) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return torch.empty_like(anchor)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor | None) -> tuple[None, None]:
        return None, None


def linear_forward(layer: Any) -> LinearForward:
    """Return the layer's `LinearForward`, which takes over the layer's forward when it is first asked for."""
    if "linear_forward" not in vars(layer):
        layer.linear_forward = LinearForward(layer)
        replace_forward(layer, layer.linear_forward.forward)
    return layer.linear_forward


def enable_onednn(blocks: Iterable[nn.Module]) -> None:
    """Take over the layers that are large enough to gain from oneDNN, which the default `LinearImpl` calls."""
    for block in blocks:
        for layer in _plain_layers(block):
            if layer.weight is not None and onednn.is_worthwhile(layer.weight):
                linear_forward(layer)


def fuse_adapters(modules: Iterable[nn.Module]) -> None:
    """Have those of the modules that are local linear layers with plain LoRA add its term inside their own GEMMs."""
    for layer in modules:
        if type(adapter := get_lora_adapter(layer)) is LoraAdapter and _is_plain(layer) and adapter.can_fuse(layer):
            owner = linear_forward(layer)
            if owner._is_local and owner.fused is None and owner.deferred is None:
                owner.adapter, adapter.is_fused = adapter, True


@contextmanager
def only_on_tokens(layers: Iterable[nn.Module], shape: torch.Size, tokens: torch.Tensor) -> Iterator[None]:
    """Inside, the layers multiply only these distinct `tokens` of a flattened `[batch, length]`. Others get zeros.

    Inputs and outputs keep their shapes, so dropout and collectives around a layer are as they would be without.
    """

    def gather(whole: torch.Tensor) -> torch.Tensor:
        return whole.flatten(0, 1).index_select(0, tokens)

    def scatter(part: torch.Tensor) -> torch.Tensor:
        return part.new_zeros(shape.numel(), part.shape[1]).index_copy_(0, tokens, part).unflatten(0, shape)

    def on_tokens(forward: Callable[[torch.Tensor], torch.Tensor], input: torch.Tensor) -> torch.Tensor:
        if input.shape[:-1] != shape:  # a tile, or a shard of the sequence
            return forward(input)
        return with_adjoint(forward(with_adjoint(input, gather, scatter)), scatter, gather)

    with ExitStack() as stack:
        for layer in layers:
            owner, dropout = vars(layer).get("linear_forward"), getattr(layer, "lora_dropout", None)
            draws_masks = owner and owner.adapter and dropout is not None and dropout.training and dropout.p
            if not (draws_masks or (owner and owner.fused)):
                stack.enter_context(overriding(layer, partial(on_tokens, layer.forward)))
        yield


@contextmanager
def packed_weights(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Inside, plain linear layers on the CPU multiply with packed copies of their weights, without gradients.

    A layer makes its copy when it first runs, since only then has FSDP gathered the weight.
    """

    def forward_of(layer: Any) -> Callable[[torch.Tensor], torch.Tensor]:
        unpacked = layer.forward
        packed = cache(lambda: onednn.pack(layer.weight if linear.output_dim(layer) == 0 else layer.weight.T))
        adapter = getattr(vars(layer).get("linear_forward"), "adapter", None)

        def forward(input: torch.Tensor) -> torch.Tensor:
            output = packed()(input, layer.bias)
            return adapter.add(layer, input, output) if adapter else output

        return lambda input: forward(input) if input.numel() else unpacked(input)

    with ExitStack() as stack:
        for layer in (layer for module in modules for layer in _plain_layers(module)):
            owner = vars(layer).get("linear_forward")
            if (owner.is_plain if owner else "forward" not in vars(layer)) and onednn.can_pack(layer.weight):
                stack.enter_context(overriding(layer, forward_of(layer)))
        yield


def allow_overlap(layer: nn.Module) -> list[LinearForward]:
    """Take over a column-parallel layer and its adapter's matrices, so that tensor parallel can run their wgrads."""
    owners = [linear_forward(each) for each in _plain_layers(layer)]
    for owner in owners:
        owner.is_overlapped = True
    return owners


class WeightGradStore:
    """Collects the wgrads of the blocks' linear layers, which a zero-bubble schedule runs when it would be idle."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        self._deferred: dict[nn.Module, list[DeferredWeightGrad]] = {block: [] for block in blocks}
        for block, deferred in self._deferred.items():
            for layer in _plain_layers(block):
                linear_forward(layer).deferred = deferred

    def take(self, blocks: Iterable[nn.Module]) -> dict[nn.Module, list[DeferredWeightGrad]]:
        """Remove and return the wgrads that backward has left in each of these blocks."""
        taken = {block: self._deferred[block].copy() for block in blocks}
        for block in taken:
            self._deferred[block].clear()
        return taken


@contextmanager
def without_deferring(module: nn.Module) -> Iterator[None]:
    """The module's layers that run in this context will compute their wgrads in backward itself."""
    owners = [vars(layer)["linear_forward"] for layer in module.modules() if "linear_forward" in vars(layer)]
    deferred = {owner: owner.deferred for owner in owners}
    try:
        for owner in owners:
            owner.deferred = None
        yield
    finally:
        for owner in owners:
            owner.deferred = deferred[owner]


def _plain_layers(block: nn.Module) -> Iterator[Any]:
    return filter(_is_plain, block.modules())


def _is_plain(layer: nn.Module) -> bool:
    """Return whether the layer's forward, as the user handed it over, is the product and nothing else."""
    return linear.is_plain(layer) and not has_user_forward(layer)


def _flatten(tensor: torch.Tensor) -> torch.Tensor:
    return torch.atleast_2d(tensor).flatten(0, -2)


def _is_autocast(input: torch.Tensor) -> bool:
    return not input.is_meta and torch.is_autocast_enabled(input.device.type)  # torch raises for the meta device

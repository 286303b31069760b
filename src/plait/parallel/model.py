"""The module at the top: blocks, head and loss run inside its one forward, where FSDP has them gathered."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from plait.data.packing import MicroBatch
from plait.distributed.comm import with_adjoint
from plait.kernels.attention import packed_lengths
from plait.kernels.fp64 import at_least_fp32, force_fp64
from plait.kernels.lm_head import LMHead, VocabShard, share_tied_gradient
from plait.kernels.override import overriding
from plait.models.moe import balancing_loss
from plait.models.structure import vocabulary_size
from plait.names import is_inside
from plait.parallel.output import Output, TPState
from plait.parallel.pipeline.p2p import FlatTree
from plait.parallel.pipeline.stage import StageCall

Work = Callable[[Any], torch.Tensor | None]
"""Reads a micro-batch's output, and returns what backward starts from, if anything."""

Reading = Callable[..., Any]
"""Makes the output that a loss sees, from the values that came with it."""


class ModelWithLoss(nn.Module):
    """As it stands, for a plain `nn.Sequential`, whose loss gets what the last layer returns."""

    def __init__(self, model: Any, heads: Mapping[str, nn.Module], dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.heads = nn.ModuleDict(heads)
        self.dtype = dtype
        self.upcast_dtype = torch.float32
        """What the casts to fp32 in the model become. Those in a user's own layers stay as they are."""
        self.is_dummy = False
        """Whether the backward pass under way only keeps this rank in step with the others."""
        self.has_dropout = True

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and self.has_dropout)

    def forward(self, micro: Any, work: Work, visit: StageCall) -> torch.Tensor:
        self.turn_to(micro)
        with force_fp64(self.upcast_dtype):
            with visit.confining(self.model):
                reading, values = self._run(micro, visit)
            if visit.leaving is not None:
                anchor, visit.leaving = self._anchored(visit.leaving)
                return anchor
            anchor, parcel = self._anchored(FlatTree.of(values))
            objective = work(reading(*parcel.opened()))
            return anchor if objective is None else objective + anchor

    def turn_to(self, micro: Any) -> None:
        """Before each pass, forward or backward. In a pipeline, other micro-batches have run between the two."""
        self.is_dummy = False

    def _run(self, micro: Any, visit: StageCall) -> tuple[Reading, tuple[Any, ...]]:
        return lambda output: output, (self.model(micro.inputs),)

    def _anchored(self, parcel: FlatTree) -> tuple[torch.Tensor, FlatTree]:
        if not parcel.differentiable:
            return torch.zeros(()), parcel
        anchor, *tensors = _Anchor.apply(self, *parcel.differentiable)
        return anchor, parcel.through(lambda _: tensors)


class _Anchor(torch.autograd.Function):
    """A zero to add to any loss, so that backward runs through every block and its collectives on every rank."""

    @staticmethod
    def forward(ctx: Any, root: ModelWithLoss, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.root, ctx.blank = root, tensors[0].new_zeros(()).expand(tensors[0].shape)
        ctx.set_materialize_grads(False)
        return tensors[0].real.new_zeros(()), *(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, _: Any, *slopes: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.root.is_dummy = all(each is None for each in slopes)
        return None, ctx.blank.contiguous() if ctx.root.is_dummy else slopes[0], *slopes[1:]


class CausalLMWithLoss(ModelWithLoss):
    def __init__(self, model: Any, heads: Mapping[str, nn.Module], dtype: torch.dtype) -> None:
        super().__init__(model, heads, dtype)
        self.upcast_dtype = at_least_fp32(dtype)
        self.backbone: str | None = None
        """The module whose output the head reads. Without one, the stock forward runs whole."""
        self.routers: dict[nn.Module, int] = {}
        """Those that the balancing loss reads, each with the place of the logits in its output."""
        self.tp_state = TPState()
        self._whole_vocabulary = VocabShard.unsharded(vocabulary_size(model))
        self._takes = inspect.signature(model.forward).parameters.keys()

    def turn_to(self, micro: MicroBatch) -> None:
        super().turn_to(micro)
        self.tp_state.activations.turn_to(micro.inputs["input_ids"].shape[1])

    def _run(self, micro: MicroBatch, visit: StageCall) -> tuple[Reading, tuple[Any, ...]]:
        stream, device = self.tp_state.activations, micro.targets.device
        own = stream.enter(len(micro.segment_lengths), device)
        given = {key: value for key, value in micro.inputs.items() if key != "token_type_ids" or key in self._takes}
        inputs = {key: value[own] for key, value in given.items()} | visit.caching
        with packed_lengths(micro.segment_lengths[own]):
            ran = self._run_whole(micro, inputs) if self.backbone is None else self._run_body(micro, inputs, visit)
        stream.leave(device)
        return ran

    def _head(self, logits: Callable[..., torch.Tensor], trained: list[nn.Parameter], product: Any) -> LMHead:
        vocabulary = self.tp_state.vocabulary or self._whole_vocabulary
        return LMHead(logits, trained, product, vocabulary, has_padding=self.tp_state.activations.batch_multiple > 1)

    def _run_whole(self, micro: MicroBatch, inputs: dict[str, Any]) -> tuple[Reading, tuple[Any, ...]]:
        output = self.model(**inputs, output_hidden_states=True, return_dict=True)
        hidden = (output.get("hidden_states") or [None])[-1]
        is_per_token = isinstance(hidden, torch.Tensor) and hidden.shape[:-1] == output.logits.shape[:-1]
        head = self._head(lambda logits: logits, [], None)
        values = output.logits.flatten(0, 1), hidden.flatten(0, 1) if is_per_token else None
        return partial(Output, micro, head, self.tp_state.activations, self.heads), values

    def _run_body(self, micro: MicroBatch, inputs: dict[str, Any], visit: StageCall) -> tuple[Reading, tuple[Any, ...]]:
        name = self.backbone
        assert name is not None
        body = self.model.get_submodule(name)
        outputs = []

        def leave(_: nn.Module, args: Any, output: Any) -> None:
            outputs.append(output)
            raise _BodyHasRun

        product = self.model.get_output_embeddings()
        with (
            share_tied_gradient(self.model.get_input_embeddings(), product) as aliases,
            self._recording_routers(visit.carried),
            body.register_forward_hook(leave),
            suppress(_BodyHasRun),
        ):
            self.model(**inputs, return_dict=True)
        output = outputs.pop()
        wrap = type(output)

        def after_body(call: Callable[[torch.Tensor], torch.Tensor], states: torch.Tensor, **more: Any) -> torch.Tensor:
            """The model's own forward, so that it scales or caps logits and weighs its experts in its own way."""
            stub = wrap(last_hidden_state=states[None], **more)
            with force_fp64(self.dtype), overriding(body, lambda *args, **kwargs: stub):
                return call(states.new_zeros((1, len(states)), dtype=torch.long))

        def logits(ids: torch.Tensor) -> torch.Tensor:
            return self.model(input_ids=ids, use_cache=False, return_dict=True).logits.squeeze(0)

        def reading(states: torch.Tensor, routed: list[torch.Tensor]) -> Output:
            def balance(tokens: torch.Tensor) -> torch.Tensor:
                own = tuple(layer.flatten(0, -2)[tokens] for layer in routed)
                return after_body(partial(balancing_loss, self.model), states[:0].detach(), router_logits=own)

            return Output(
                micro, head, self.tp_state.activations, self.heads, states, states, balance if routed else None
            )

        named = self.model.named_parameters(remove_duplicate=False) if torch.is_grad_enabled() else ()
        trained = {parameter: None for own, parameter in named if parameter.requires_grad and not is_inside(own, name)}
        head = replace(self._head(partial(after_body, logits), list(trained), product), aliases=aliases)
        return reading, (output.last_hidden_state.flatten(0, 1), visit.carried)

    @contextmanager
    def _recording_routers(self, routed: list[torch.Tensor]) -> Iterator[None]:
        def record(router: nn.Module, args: Any, output: Any) -> None:
            logits = output[self.routers[router]] if isinstance(output, tuple) else output
            # Every tensor rank has the whole balancing loss, and would add all of its gradient to their sum.
            terms = self.tp_state.terms.get(router, 1)
            if logits is not None:
                routed.append(with_adjoint(logits, lambda logits: logits, lambda slopes: slopes / terms))

        with ExitStack() as stack:
            for router in self.routers:
                stack.enter_context(router.register_forward_hook(record))
            yield


class _BodyHasRun(Exception):
    pass

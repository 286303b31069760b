"""The root module. Layers, head and loss all run inside its forward, where FSDP has the head's weights all-gathered."""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from plait import fast_paths
from plait.data.packing import MicroBatch
from plait.distributed.comm import alias, with_adjoint
from plait.fast_paths import FastPath
from plait.kernels.attention import after_prefixes
from plait.kernels.experts import count_choices
from plait.kernels.fp64 import at_least_fp32, force_fp64
from plait.kernels.lm_head import LMHead, VocabShard, overriding, share_tied_gradient
from plait.kernels.override import SubstituteFunctions
from plait.kernels.recurrent.intercept import recurrent_pass
from plait.kernels.uploads import upload
from plait.models.moe import balancing_loss, has_balancing_loss
from plait.models.structure import vocabulary_size
from plait.models.vision import TOKEN_TYPES
from plait.parallel.images import ImageEncoder, SentImages
from plait.parallel.linear import only_on_tokens
from plait.parallel.output import Output, TokenShard, TokenSharder, TPState
from plait.parallel.pipeline.p2p import FlatTree
from plait.parallel.pipeline.stage import Stage, StageExit, only_stage
from plait.parallel.routers import Routers

_ModelOutputs = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function that makes the `out` that a loss sees, and its arguments."""
_MOST_TARGETS = 0.75
"""With a larger share of targets, picking their tokens in the last layer saves too little for the copies it takes."""


class MicroBatchContext:
    """All that belongs to one micro-batch on one stage, from its forward pass to its backward pass.

    It is no dataclass, since FSDP would search one for tensors to move and to hook.
    """

    def __init__(
        self,
        micro_batch: Any,
        stage: Stage,
        loss_fn: Callable[[Any], torch.Tensor | None],
        received: FlatTree | None = None,
        cache_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.micro_batch, self.stage = micro_batch, stage
        self.loss_fn = loss_fn
        """Is called with `out` on the last stage, and returns the tensor that backward starts from, if any."""
        self.cache_kwargs = cache_kwargs or {"use_cache": False}
        self.reads_only_targets = False
        """Set where the loss is known to read nothing of the other tokens."""
        self.shard: TokenShard | None = None
        """This context rank's tokens. Forward sets it, unless it is set already."""
        self._inputs = received.differentiable if received else []
        # Layers may write into their inputs, which autograd forbids for leaves.
        contents: Any = (
            received.map_differentiable(lambda leaves: [*map(alias, leaves)]).unflatten()
            if received
            else (None, [], ())
        )
        self.stage_input: Any = contents[0]
        """What the previous stage's last layer has returned."""
        self.router_logits: list[torch.Tensor] = contents[1]
        """Each stage appends its own, for the balancing loss on the last."""
        self.sent_images: tuple[Any, ...] = contents[2]
        """The fields of a `SentImages`, which the first stage sets."""
        self.expert_counts: torch.Tensor | None = None
        """If it is set, forward adds the tokens that each expert gets."""
        self.to_send: FlatTree | None = None
        """Forward leaves the next stage's input here."""
        self.got_no_grad = False
        """Backward sets this if no gradient reaches the layers, and it runs only to join their collectives."""

    def input_grads(self) -> list[torch.Tensor | None]:
        """Return the gradients that the previous stage needs, after backward."""
        return [] if self.got_no_grad else [leaf.grad for leaf in self._inputs]


class ModelWithLoss(nn.Module):
    """This class itself serves a plain `nn.Sequential`, whose loss gets what the last layer returns."""

    def __init__(self, model: Any, heads: Mapping[str, nn.Module], dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.heads = nn.ModuleDict(heads)
        self.dtype = dtype
        self.upcast_dtype = torch.float32
        """What the model's casts to fp32 become. Those in a user's own layers stay as they are."""
        self.has_dropout = True
        self.routers: Routers | None = None
        self._has_set_mode = False

    def train(self, mode: bool = True) -> Self:
        """Every call of the engine sets the mode, so the modules are visited only when it changes."""
        mode = mode and self.has_dropout
        if not (self._has_set_mode and mode == self.training):
            super().train(mode)
            self._has_set_mode = True
        return self

    def forward(self, context: MicroBatchContext) -> torch.Tensor:
        """Run one stage, and return the scalar that backward starts from: the loss, or a zero before the last stage."""
        with force_fp64(self.upcast_dtype), self.activate(context):
            try:
                with only_stage(self.model, context.stage, context.stage_input):
                    make_output, values = self._run_model(context)
            except StageExit as exited:
                zero, context.to_send = _anchor(context, (exited.output, context.router_logits, context.sent_images))
                return zero
            zero, anchored = _anchor(context, values)
            loss = context.loss_fn(make_output(*anchored.unflatten()))
            if loss is None:
                return zero
            return (context.shard.share_of(loss) if context.shard else loss) + zero

    def activate(self, context: MicroBatchContext) -> AbstractContextManager[None]:
        """Show `context` to the model's hooks, which take no arguments of ours. Backward needs this for recompute."""
        return nullcontext()

    def _run_model(self, context: MicroBatchContext) -> _ModelOutputs:
        return lambda output: output, (self.model(context.micro_batch.inputs),)


def _anchor(context: MicroBatchContext, value: Any) -> tuple[torch.Tensor, FlatTree]:
    tree = FlatTree.flatten(value)
    if not tree.differentiable:
        return torch.zeros(()), tree
    zero, *tensors = _Anchor.apply(context, *tree.differentiable)
    return zero, tree.map_differentiable(lambda _: tensors)


class _Anchor(torch.autograd.Function):
    """Gives a zero to add to any loss, so that backward runs through every layer and its collectives on every rank."""

    @staticmethod
    def forward(ctx: Any, context: MicroBatchContext, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.context = weakref.ref(context)  # it holds this node's outputs, and the collector can't see that cycle
        ctx.zeros = tensors[0].new_zeros(()).expand(tensors[0].shape)
        ctx.has_router_logits = bool(context.router_logits)
        ctx.set_materialize_grads(False)
        return tensors[0].real.new_zeros(()), *(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, _: Any, *grad_outputs: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        got_no_grad = all(grad is None for grad in grad_outputs)
        if (context := ctx.context()) is not None:
            context.got_no_grad = got_no_grad
        # The routers' logits alone would reach no experts of the last block, whose collectives other ranks wait in.
        needs_zeros = got_no_grad or (ctx.has_router_logits and grad_outputs[0] is None)
        return None, ctx.zeros.contiguous() if needs_zeros else grad_outputs[0], *grad_outputs[1:]


class CausalLMWithLoss(ModelWithLoss):
    """Runs the backbone once, and then the model's own forward with a stub for the backbone on each chunk of tokens."""

    def __init__(self, model: Any, heads: Mapping[str, nn.Module], dtype: torch.dtype) -> None:
        super().__init__(model, heads, dtype)
        self.upcast_dtype = at_least_fp32(dtype)
        self.backbone: str | None = None
        """The name of the module whose output the LM head reads. Without one, the model's forward runs whole."""
        self.has_recurrent_layers = False
        self.image_encoder: ImageEncoder | None = None
        self.hides_packing = False
        """Whether packed images get a mask of ones. transformers misplaces them in the masks of sequences that it
        knows to be packed, and varlen attention keeps rows apart by itself."""
        self.only_at_targets: list[nn.Module] = []
        """The last layer's linear layers whose outputs at a token reach no other token."""
        self.tp_state, self.token_sharder = TPState(), TokenSharder()
        self._whole_vocabulary = VocabShard.unsharded(vocabulary_size(model))
        self._unknown_inputs = set(TOKEN_TYPES) - inspect.signature(model.forward).parameters.keys()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.image_encoder:
            self.image_encoder.keep_eval_mode()
        return self

    @contextmanager
    def activate(self, context: MicroBatchContext) -> Iterator[None]:
        shard = self._shard_of(context)
        with (
            self.token_sharder.activate(shard),
            self.tp_state.activations.activate(shard.local),
            self._skipping_prompts(context.micro_batch) if context.reads_only_targets else nullcontext(),
        ):
            yield

    def _skipping_prompts(self, micro: MicroBatch) -> AbstractContextManager[None]:
        if not (self.only_at_targets and fast_paths.is_allowed(FastPath.LAST_LAYER_AT_TARGETS)):
            return nullcontext()
        shape, tokens = micro.inputs["input_ids"].shape, micro.predictors.on_device
        if micro.prefixes:  # a shared token predicts for several rows
            tokens = upload(np.unique(micro.predictors.on_host), tokens.device)
        if not 0 < len(tokens) <= _MOST_TARGETS * shape.numel():
            fast_paths.applies(FastPath.LAST_LAYER_AT_TARGETS, "most tokens are targets")
            return nullcontext()
        fast_paths.record_run(FastPath.LAST_LAYER_AT_TARGETS)
        return only_on_tokens(self.only_at_targets, shape, tokens)

    def _shard_of(self, context: MicroBatchContext) -> TokenShard:
        context.shard = context.shard or self.token_sharder.shard(context.micro_batch)
        return context.shard

    def _run_model(self, context: MicroBatchContext) -> _ModelOutputs:
        micro: MicroBatch = context.micro_batch
        activations, device = self.tp_state.activations, micro.targets.device
        own = activations.enter(len(micro.segment_lengths), device)
        shard = self._shard_of(context)
        inputs = {key: value[own] for key, value in shard.inputs.items() if key not in self._unknown_inputs}
        with (
            shard.running(micro.segment_lengths[own]),
            after_prefixes(micro.prefixes),
            recurrent_pass(shard.sequences(micro.segment_lengths[own])) if self.has_recurrent_layers else nullcontext(),
            self._reading_routers(context),
            self._giving_images(context) as images,
        ):
            inputs |= {**images, **context.cache_kwargs}
            if self.hides_packing and micro.images:
                inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
            if self.hides_packing:  # only the mask reads the types, and on context ranks too it is one of whole rows
                inputs |= {key: micro.inputs[key][own] for key in inputs if key in TOKEN_TYPES}
            if self.backbone is None:
                outputs = self._run_whole(micro, shard, inputs)
            else:
                outputs = self._run_backbone(self.backbone, micro, shard, inputs, context.router_logits)
        activations.leave(device)
        return outputs

    def _run_whole(self, micro: MicroBatch, shard: TokenShard, inputs: dict[str, Any]) -> _ModelOutputs:
        output = self.model(**inputs, output_hidden_states=True, return_dict=True)
        hidden = (output.get("hidden_states") or [None])[-1]
        is_per_token = isinstance(hidden, torch.Tensor) and hidden.shape[:-1] == output.logits.shape[:-1]
        head = self._lm_head(lambda logits: logits, [], None)
        values = [shard.own_outputs(each).flatten(0, 1) for each in (output.logits, hidden)[: 1 + is_per_token]]
        make_output = partial(Output, micro, head, shard.around(self.tp_state.activations), self.heads)
        return make_output, (values[0], values[1] if is_per_token else None)

    def _run_backbone(
        self, name: str, micro: MicroBatch, shard: TokenShard, inputs: dict[str, Any], router_logits: list[torch.Tensor]
    ) -> _ModelOutputs:
        backbone, projection = self.model.get_submodule(name), self.model.get_output_embeddings()
        outputs = []

        def leave(_: nn.Module, args: Any, output: Any) -> None:
            outputs.append(output)
            raise _BackboneHasRun

        if self.routers and has_balancing_loss(self.model):
            # transformers would collect the logits too, with hooks that keep a block from being compiled.
            inputs = inputs | {"output_router_logits": False}
        with (
            share_tied_gradient(self.model.get_input_embeddings(), projection) as aliases,
            backbone.register_forward_hook(leave),
            suppress(_BackboneHasRun),
        ):
            self.model(**inputs, return_dict=True)
        output = outputs.pop()
        output_type = type(output)

        def on_hidden(call: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor, **more: Any) -> torch.Tensor:
            """Call the model itself, so that it scales or caps logits and weighs its experts in its own way."""
            stub = output_type(last_hidden_state=hidden[None], **more)
            with force_fp64(self.dtype), overriding(backbone, lambda *args, **kwargs: stub):
                return call(hidden.new_zeros((1, len(hidden)), dtype=torch.long))

        def logits(ids: torch.Tensor) -> torch.Tensor:
            return self.model(input_ids=ids, use_cache=False, return_dict=True).logits.squeeze(0)

        def make_output(hidden: torch.Tensor, routed: list[torch.Tensor]) -> Output:
            def balance() -> list[torch.Tensor]:
                # transformers pools all layers' tokens, so they can pass as one layer, which takes far fewer kernels.
                layers = torch.stack([layer.flatten(0, -2) for layer in routed], dim=1)
                by_token = shard.all_gather(layers)[micro.tokens.on_device]
                rows = zip(by_token.split([tokens for tokens, _ in micro.row_sizes]), micro.row_sizes, strict=True)
                of_row = partial(on_hidden, partial(balancing_loss, self.model), hidden[:0].detach())
                # In transformers 5.17 the loss calls `bincount`, which would wait for the GPU twice for each row.
                with SubstituteFunctions({torch.bincount: count_choices}):
                    return [
                        of_row(router_logits=(own.flatten(0, 1),)).expand(count) for own, (_, count) in rows if count
                    ]

            activations = shard.around(self.tp_state.activations)
            return Output(micro, head, activations, self.heads, hidden, hidden, balance if routed else None)

        trained = self._trained_outside(name) if torch.is_grad_enabled() else []
        head = replace(self._lm_head(partial(on_hidden, logits), trained, projection), aliases=aliases)
        return make_output, (shard.own_outputs(output.last_hidden_state).flatten(0, 1), router_logits)

    def _lm_head(self, logits: Callable[..., torch.Tensor], trained: list[nn.Parameter], projection: Any) -> LMHead:
        vocabulary = self.tp_state.vocabulary or self._whole_vocabulary
        return LMHead(logits, trained, projection, vocabulary, has_padding=self.tp_state.activations.batch_multiple > 1)

    def _trained_outside(self, backbone: str) -> list[nn.Parameter]:
        outside = self.model.named_modules(memo={self.model.get_submodule(backbone)})
        return list({own: None for _, module in outside for own in module.parameters(False) if own.requires_grad})

    def _giving_images(self, context: MicroBatchContext) -> AbstractContextManager[dict[str, Any]]:
        if self.image_encoder is None:
            return nullcontext({})
        if context.stage.index:
            return self.image_encoder.on_later_stage(SentImages(*context.sent_images))
        send, sends_features = partial(setattr, context, "sent_images"), context.stage.deps.sends_image_features
        return self.image_encoder.on_first_stage(context.micro_batch, self._shard_of(context), sends_features, send)

    def _reading_routers(self, context: MicroBatchContext) -> AbstractContextManager[None]:
        def keep(router: nn.Module, logits: torch.Tensor) -> None:
            # Every tensor rank has the whole balancing loss, and would add all of its gradient to their sum.
            terms = self.tp_state.terms.get(router, 1)
            if self.backbone is not None:
                context.router_logits.append(with_adjoint(logits, lambda logits: logits, lambda grad: grad / terms))

        local = self._shard_of(context).local
        return self.routers.reading(local, context.expert_counts, keep) if self.routers else nullcontext()


class _BackboneHasRun(Exception):
    pass

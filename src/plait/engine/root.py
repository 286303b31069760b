"""The module at the top: body, head and loss run inside its one forward, where FSDP has them gathered."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from plait.data.micro_batch import MicroBatch
from plait.engine.output import Output
from plait.kernels.attention import packed_as
from plait.kernels.fp64 import exactly
from plait.kernels.head import Head
from plait.kernels.override import overriding
from plait.kernels.vocabulary import Vocabulary
from plait.models.tree import vocabulary_size
from plait.names import is_inside

Work = Callable[[Output], torch.Tensor | None]
"""Reads a micro-batch's output, and returns what backward starts from, if anything."""


class Root(nn.Module):
    """`body` names the module whose output the head reads. Without one, the stock forward runs whole."""

    def __init__(self, model: Any, heads: Mapping[str, nn.Module], body: str | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.heads = nn.ModuleDict(heads)
        self.body, self.dtype = body, dtype
        self.is_weightless = False
        """Whether the backward pass under way only keeps this rank in step with the others."""
        self.vocabulary = Vocabulary.whole(vocabulary_size(model))
        self._takes = inspect.signature(model.forward).parameters.keys()

    def forward(self, micro: MicroBatch, work: Work) -> torch.Tensor:
        inputs = {key: value for key, value in micro.inputs.items() if key != "token_type_ids" or key in self._takes}
        with exactly(self.dtype):
            with packed_as(micro.lane_lengths):
                head, states, hidden = self._run_whole(inputs) if self.body is None else self._run_body(inputs)
            self.is_weightless = False
            anchor, states, hidden = _Anchor.apply(self, states, hidden)
            hidden = hidden if self.body is None else states
            objective = work(Output(micro, head, states, hidden, self.heads))
            return anchor if objective is None else objective + anchor

    def _run_whole(self, inputs: dict[str, torch.Tensor]) -> tuple[Head, torch.Tensor, torch.Tensor | None]:
        output = self.model(**inputs, use_cache=False, output_hidden_states=True, return_dict=True)
        hidden = (output.get("hidden_states") or [None])[-1]
        is_per_token = isinstance(hidden, torch.Tensor) and hidden.shape[:-1] == output.logits.shape[:-1]
        head = Head(lambda logits: logits, [], None, self.vocabulary)
        return head, output.logits.flatten(0, 1), hidden.flatten(0, 1) if is_per_token else None

    def _run_body(self, inputs: dict[str, torch.Tensor]) -> tuple[Head, torch.Tensor, None]:
        assert self.body is not None
        body = self.model.get_submodule(self.body)
        outputs = []

        def leave(_: nn.Module, args: Any, output: Any) -> None:
            outputs.append(output)
            raise _BodyHasRun

        with body.register_forward_hook(leave), suppress(_BodyHasRun):
            self.model(**inputs, use_cache=False, return_dict=True)
        output = outputs.pop()
        wrap = type(output)

        def logits(states: torch.Tensor) -> torch.Tensor:
            """The model's own forward, so that it scales or caps the logits in its own way."""
            ids = states.new_zeros((1, len(states)), dtype=torch.long)
            with (
                exactly(self.dtype),
                overriding(body, lambda *args, **kwargs: wrap(last_hidden_state=states[None])),
            ):
                return self.model(input_ids=ids, use_cache=False, return_dict=True).logits.squeeze(0)

        named = self.model.named_parameters(remove_duplicate=False)
        trained = {
            parameter: None for name, parameter in named if parameter.requires_grad and not is_inside(name, self.body)
        }
        head = Head(logits, list(trained), self.model.get_output_embeddings(), self.vocabulary)
        return head, output.last_hidden_state.flatten(0, 1), None


class _BodyHasRun(Exception):
    pass


class _Anchor(torch.autograd.Function):
    """A zero to add to any loss, so that backward runs through every block and its collectives on every rank."""

    @staticmethod
    def forward(ctx: Any, root: Root, states: torch.Tensor, hidden: torch.Tensor | None) -> tuple[Any, ...]:
        ctx.root, ctx.blank = root, states.new_zeros(()).expand(states.shape)
        ctx.set_materialize_grads(False)
        return states.new_zeros(()), states, hidden

    @staticmethod
    def backward(ctx: Any, _: Any, of_states: torch.Tensor | None, of_hidden: torch.Tensor | None) -> tuple[Any, ...]:
        if of_states is None and of_hidden is None:
            ctx.root.is_weightless = True
            of_states = ctx.blank.contiguous()
        return None, of_states, of_hidden

"""`out`, which a loss sees of the model, and how its tokens are sharded over the context and tensor ranks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from plait.data.packing import MicroBatch
from plait.errors import PlaitError, Refusal
from plait.kernels.attention import packed_lengths
from plait.kernels.divergence import token_divergences
from plait.kernels.fp64 import at_least_fp32
from plait.kernels.lm_head import LMHead, VocabShard, accumulate_wgrad, cross_entropy_sum, token_scores
from plait.kernels.recurrent.scans import Sequences
from plait.kernels.recurrent.sequences import PackedSequences
from plait.kernels.uploads import Indices, upload


class SelectedTokens:
    """The hidden states of the tokens that go through the LM head. In this base class every rank has them all."""

    def __init__(self, states: torch.Tensor) -> None:
        self.states = states

    def own(self, targets: torch.Tensor) -> torch.Tensor:
        """Return the targets of this rank's logits. Padding has a negative one."""
        return targets

    def like_states(self, values: torch.Tensor) -> torch.Tensor:
        """Turn a vector for each token into one for each of `states`."""
        return values

    def whole(self, values: torch.Tensor) -> torch.Tensor:
        """Turn a value for each of this rank's logits into one for each token."""
        return values

    def total(self, value: torch.Tensor) -> torch.Tensor:
        """Turn a sum over this rank's logits into the sum over all ranks'."""
        return value


class ActivationLayout:
    """How the residual stream is sharded over the tensor ranks. In this base class it is replicated."""

    batch_multiple = 1
    is_sharded = False
    """Whether `whole` takes a collective."""
    features = slice(None)
    """The hidden features that this rank's part of the LM head takes."""

    def activate(self, micro_batch: MicroBatch) -> AbstractContextManager[None]:
        """Surround each pass over `micro_batch`, forward or backward."""
        return nullcontext()

    def enter(self, batch_size: int, device: torch.device) -> slice:
        """Return the part of the batch dimension whose ids, positions and masks this rank's model gets."""
        return slice(None)

    def leave(self, device: torch.device) -> None:
        """This is called after the backbone."""

    def select_tokens(self, states: torch.Tensor, indices: Indices) -> SelectedTokens:
        return SelectedTokens(states[indices.on_device])

    def whole(self, states: torch.Tensor, indices: Indices) -> torch.Tensor:
        return states[indices.on_device]


class TokenShard:
    """The tokens of a micro-batch that this context rank has. In this base class it has them all."""

    def __init__(self, micro_batch: MicroBatch) -> None:
        self.local = micro_batch
        """Its `inputs` and `tokens` are those of the shard, as the blocks see it."""
        self.inputs = micro_batch.inputs
        """What the model's forward gets."""

    def running(self, segment_lengths: list[list[int]]) -> AbstractContextManager[None]:
        """Surround the model's forward on sequences with these segments."""
        return packed_lengths(segment_lengths)

    def sequences(self, segment_lengths: list[list[int]]) -> Sequences | None:
        """Return what recurrent layers need to know of those sequences, if anything."""
        return PackedSequences(segment_lengths, self.local.targets.device) if self.local.is_packed else None

    def own_inputs(self, values: torch.Tensor, dim: int) -> torch.Tensor:
        """Cut a value for each token as `inputs` are cut."""
        return values

    def own_inputs_among(self, indices: np.ndarray) -> torch.Tensor | None:
        """Return which of the tokens at these flat `indices` are in `inputs`, or `None` for all."""
        return None

    def own_outputs(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return the shard of the model's `[batch, length, ...]` outputs."""
        return outputs

    def all_gather(self, values: torch.Tensor) -> torch.Tensor:
        """Turn a value for each of the shard's flattened tokens into one for each of the micro-batch's, for a loss."""
        return values

    def around(self, activations: ActivationLayout) -> ActivationLayout:
        """Return how the last hidden states are sharded in all, given how the tensor ranks shard this shard."""
        return activations

    def share_of(self, loss: torch.Tensor) -> torch.Tensor:
        """Return the loss, with the gradient that this rank's backward starts from."""
        return loss


class TokenSharder:
    """Makes a micro-batch's `TokenShard`, and shows it to the model's hooks."""

    def shard(self, micro_batch: MicroBatch) -> TokenShard:
        return TokenShard(micro_batch)

    def activate(self, shard: TokenShard) -> AbstractContextManager[None]:
        return nullcontext()


@dataclass(frozen=True)
class TPState:
    """What the root module must know of a tensor-parallel model."""

    vocabulary: VocabShard | None = None
    """This rank's part of the vocabulary, if the LM head is vocab-parallel."""
    activations: ActivationLayout = field(default_factory=ActivationLayout)
    terms: dict[nn.Module, int] = field(default_factory=dict)
    """The modules whose gradients the ranks add up, each with the number of terms."""


class TeacherStates(NamedTuple):
    """What a teacher's logits are made from."""

    head: LMHead
    by_row: list[torch.Tensor]
    """For each of the micro-batch's rows, the last hidden states that predict its targets. They lie on the host."""


class Divergence(NamedTuple):
    """Both are `[rows, length]`: position t is about the distributions that predict token t, and 0 if no target."""

    loss: torch.Tensor
    kl: torch.Tensor
    """KL(teacher || student), whichever divergence the loss is. It has no gradient."""


class _on_demand:
    """A `cached_property` without Python 3.11's lock, which would keep the probe's other threads from a collective."""

    def __init__(self, compute: Callable[["Output"], torch.Tensor]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, output: "Output | None", _: type) -> torch.Tensor:
        if output is None:
            return self  # type: ignore[return-value]
        with torch.set_grad_enabled(output._is_training):  # a value first read under `no_grad` is kept
            value = vars(output)[self._compute.__name__] = self._compute(output)
        return value


class Output:
    """`logprobs`, `entropy` and `mask` are `[rows, length]`: position t is about token t, and 0 if no target.

    `hidden`, `heads[name]` and `logits` are as the unmodified model gives them: position t has seen token t.
    Padding has a hidden state of 0. Each value is computed when it is first read.
    """

    def __init__(
        self,
        micro: MicroBatch,
        head: LMHead,
        activations: ActivationLayout,
        heads: nn.ModuleDict,
        states: torch.Tensor,
        hidden: torch.Tensor | None,
        balance: Callable[[], list[torch.Tensor]] | None = None,
    ) -> None:
        self._micro, self._head, self._states, self._hidden = micro, head, states, hidden
        self._scores: tuple[torch.Tensor, torch.Tensor] | None = None
        self._activations, self._modules, self._balance = activations, heads, balance
        self._is_training = torch.is_grad_enabled()
        self._head_values: dict[str, Any] = {}
        self._announce: Callable[[str], None] = lambda name: None
        self._teacher: TeacherStates | None = None

    @_on_demand
    def mask(self) -> torch.Tensor:
        return self._in_rows(torch.ones_like(self._micro.targets, dtype=torch.bool), self._micro.target_indices)

    @_on_demand
    def logprobs(self) -> torch.Tensor:
        scores = self._scores or self._token_scores(entropy=False)
        return self._in_rows(scores[0], self._micro.target_indices)

    @_on_demand
    def entropy(self) -> torch.Tensor:
        self._scores = self._token_scores(entropy=True)
        return self._in_rows(self._scores[1], self._micro.target_indices)

    @_on_demand
    def balancing_loss(self) -> torch.Tensor:
        """At each target, what a mixture of experts would add to the loss of that row alone; 0 for other models."""
        micro = self._micro
        if self._balance and self._activations.is_sharded:
            self._announce("balancing_loss")
        by_row = self._balance() if self._balance and len(micro.targets) else []
        terms = torch.cat(by_row) if by_row else self._states.new_zeros(len(micro.targets))
        return self._in_rows(terms.to(self._loss_dtype), micro.target_indices)

    @_on_demand
    def hidden(self) -> torch.Tensor:
        if self._hidden is None:
            raise PlaitError("This model doesn't give out its last hidden state. Use out.logprobs or out.logits.")
        if self._activations.is_sharded:
            self._announce("hidden")
        return self._in_rows(self._activations.whole(self._hidden, self._micro.tokens), self._micro.token_indices)

    @property
    def heads(self) -> Mapping[str, Any]:
        return _LazyMapping(list(self._modules), self._head_value)

    @_on_demand
    def logits(self) -> torch.Tensor:
        self._announce("logits")
        selected = self._activations.select_tokens(self._states, self._micro.tokens)
        with nullcontext() if self._is_training else accumulate_wgrad({}, self._head.product):  # its product is faster
            logits = selected.whole(self._head.vocabulary.all_gather_logits(self._head.logits(selected.states)))
        return self._in_rows(logits, self._micro.token_indices)

    def divergence(self, beta: float = 0.0) -> Divergence:
        """The generalized JSD to the call's teacher. It is KL(teacher || student) at `beta` 0, and the reverse at 1."""
        if self._teacher is None:
            raise Refusal("out.divergence needs a teacher. Pass its engine to `step` or `evaluate` as teacher=.")
        if not 0 <= beta <= 1:
            raise Refusal(f"out.divergence has beta={beta}; it takes a number from 0 to 1.")
        self._announce("divergence")
        micro, places = self._micro, self._micro.target_indices
        selected = self._activations.select_tokens(self._states, micro.predictors)
        theirs = selected.like_states(
            upload(torch.cat(self._teacher.by_row), places.device)[places.argsort().argsort()]
        )
        values = token_divergences(self._head, selected.states, self._teacher.head, theirs, beta)
        return Divergence(*(self._in_rows(selected.whole(each), places) for each in values))

    def at_temperature(self, temperature: float) -> "Output":
        """The same rows with their logits divided by `temperature`, which is what sampling at it draws from."""
        if temperature == 1:
            return self

        def tempered(head: LMHead) -> LMHead:
            return replace(head, logits=lambda states: head.logits(states).to(dtype) / temperature)

        dtype = self._loss_dtype
        head = tempered(self._head)
        other = Output(self._micro, head, self._activations, self._modules, self._states, self._hidden, self._balance)
        other._is_training, other._announce = self._is_training, self._announce
        other._teacher = self._teacher and self._teacher._replace(head=tempered(self._teacher.head))
        return other

    @property
    def _loss_dtype(self) -> torch.dtype:
        return at_least_fp32(self._states.dtype)

    def _token_scores(self, entropy: bool) -> tuple[torch.Tensor, torch.Tensor]:
        self._announce("entropy" if entropy else "logprobs")
        selected = self._activations.select_tokens(self._states, self._micro.predictors)
        logprobs, entropies = token_scores(self._head, selected.states, selected.own(self._micro.targets), entropy)
        return selected.whole(logprobs), selected.whole(entropies) if entropy else entropies

    def _head_value(self, name: str) -> Any:
        if name not in self._modules:
            raise Refusal(f"The engine has no head {name!r}. Build it with heads={{{name!r}: module}}.")
        if name not in self._head_values:
            with torch.set_grad_enabled(self._is_training):
                self._head_values[name] = self._modules[name](self.hidden)
        return self._head_values[name]

    def _in_rows(self, values: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        rows, width = len(self._micro.indices), self._micro.width
        flat = values.new_zeros((rows * width, *values.shape[1:])).index_put((indices,), values)
        return flat.unflatten(0, (rows, width))


def announce_reads(output: Any, announce: Callable[[str], None]) -> None:
    """Have `announce` called with the name of each value that takes collectives, before it is computed."""
    if isinstance(output, Output):
        output._announce = announce


def row_indices(output: Output) -> list[int]:
    """Return which of the batch's rows these are."""
    return output._micro.indices


def predictor_states(output: Output) -> tuple[LMHead, torch.Tensor]:
    """Return the LM head, and the states from which it predicts the targets, row by row."""
    if output._activations.is_sharded:
        output._announce("hidden")
    states = output._activations.whole(output._states, output._micro.predictors)
    return output._head, states[output._micro.target_indices.argsort()]


def set_teacher(output: Output, teacher: TeacherStates) -> None:
    output._teacher = teacher


def cross_entropy(output: Output, scale: float) -> tuple[torch.Tensor, int, dict[str, torch.Tensor], torch.Tensor]:
    """Return the built-in loss's sum, count and metrics, and how many targets the model finds likeliest.

    `scale` is the gradient that the sum will get.
    """
    if not len(targets := output._micro.targets):
        zero = output._states.new_zeros((), dtype=output._loss_dtype)
        return zero, 0, {}, zero
    selected = output._activations.select_tokens(output._states, output._micro.predictors)
    own = cross_entropy_sum(output._head, selected.states, selected.own(targets), scale)
    total, correct = selected.total(torch.stack(own))  # in one collective
    if not output._balance:
        return total, len(targets), {}, correct
    balancing = output.balancing_loss.sum()
    return total + balancing, len(targets), {"balancing_loss": balancing}, correct


class _LazyMapping(Mapping[str, Any]):
    def __init__(self, names: list[str], compute: Callable[[str], Any]) -> None:
        self._names, self._compute = names, compute

    def __getitem__(self, name: str) -> Any:
        return self._compute(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

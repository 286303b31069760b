"""Choosing one prompt's tokens from its logits, as stock `generate` would with no other prompt and no padding."""

from abc import ABC, abstractmethod
from math import isnan

import torch

from plait.engine.generation.rules import Rules
from plait.errors import PlaitError

_OUT_OF_THE_RACE = -1e9


class Search(ABC):
    def __init__(self, prompt: list[int], rules: Rules, seed: int, device: torch.device) -> None:
        self.prompt, self.rules = prompt, rules
        self.width = max(rules.config.num_beams, rules.config.num_return_sequences)
        self._ids = torch.tensor([prompt] * self.width, device=device)
        self._generator = torch.Generator(device).manual_seed(seed)

    @abstractmethod
    def advance(self, logits: torch.Tensor) -> list[tuple[int, int]]:
        """From the logits of its rows, at first only the prompt, to the rows that run on: a parent and a token each."""

    @abstractmethod
    def results(self) -> list[list[int]]:
        """The new tokens of each sequence that is returned."""

    def _contested(self, scores: torch.Tensor) -> torch.Tensor:
        """Scores whose best are the choice. Under Gumbel noise that is a draw which rounding almost never changes."""
        if not self.rules.config.do_sample:
            return scores
        noise = torch.rand(scores.shape, generator=self._generator, device=scores.device, dtype=scores.dtype)
        return noise.log_().neg_().log_().neg_().add_(scores)

    def _stops(self, ids: torch.Tensor) -> torch.Tensor:
        stops: torch.Tensor = self.rules.criteria(ids, None)
        return stops


def search_for(prompt: list[int], rules: Rules, seed: int, device: torch.device) -> Search:
    return (Beams if rules.config.num_beams > 1 else Draws)(prompt, rules, seed, device)


class Draws(Search):
    """Sequences that don't depend on each other. Processors see them all to the end, as they do in transformers."""

    def __init__(self, prompt: list[int], rules: Rules, seed: int, device: torch.device) -> None:
        super().__init__(prompt, rules, seed, device)
        self._new: list[list[int]] = [[] for _ in range(self.width)]
        self._rows = dict.fromkeys(range(self.width), 0)
        """The row of the logits for each sequence that hasn't ended."""

    def advance(self, logits: torch.Tensor) -> list[tuple[int, int]]:
        own = logits[[self._rows.get(sequence, 0) for sequence in range(self.width)]].float()
        best, tokens = self._contested(self.rules.processors(self._ids, own)).max(-1)
        self._ids = torch.cat([self._ids, tokens[:, None]], dim=1)
        chosen, stops, are_nan = torch.stack([tokens, self._stops(self._ids), best.isnan()]).tolist()
        _check(any(are_nan))
        for sequence in self._rows:
            self._new[sequence].append(chosen[sequence])
        going = {sequence: row for sequence, row in self._rows.items() if not stops[sequence]}
        self._rows = {sequence: row for row, sequence in enumerate(going)}
        return [(row, chosen[sequence]) for sequence, row in going.items()]

    def results(self) -> list[list[int]]:
        return self._new


class Beams(Search):
    def __init__(self, prompt: list[int], rules: Rules, seed: int, device: torch.device) -> None:
        super().__init__(prompt, rules, seed, device)
        self._scores = torch.tensor([0] + [_OUT_OF_THE_RACE] * (self.width - 1), dtype=torch.float32, device=device)
        self._ended: list[tuple[float, list[int]]] = []
        """The best so far, best first."""
        ends = rules.config.eos_token_id
        # So many that enough run on even if each beam's best are all ends.
        self._candidates = self.width * (1 + (max(1, len(ends)) if isinstance(ends, list | tuple) else 1))

    def advance(self, logits: torch.Tensor) -> list[tuple[int, int]]:
        logprobs = logits.float().log_softmax(-1).expand(self.width, -1).contiguous()
        totals = (self.rules.processors(self._ids, logprobs) + self._scores[:, None]).flatten()
        scores, order = totals[places := self._contested(totals).topk(self._candidates).indices].sort(
            descending=True, stable=True
        )
        beams, tokens = places[order] // logprobs.shape[1], places[order] % logprobs.shape[1]
        ids = torch.cat([self._ids[beams], tokens[:, None]], dim=1)
        stops = self._stops(ids)
        self._note_ends(ids[: self.width], scores[: self.width], stops[: self.width])
        self._scores, kept = (scores + stops * _OUT_OF_THE_RACE).topk(self.width)
        self._ids = ids[kept]
        if stops.all() or self._is_settled():
            return []
        return list(zip((beams[kept] % len(logits)).tolist(), tokens[kept].tolist(), strict=True))

    def results(self) -> list[list[int]]:
        return [new for _, new in self._ended[: self.rules.config.num_return_sequences]]

    def _note_ends(self, ids: torch.Tensor, scores: torch.Tensor, stops: torch.Tensor) -> None:
        new = ids[:, len(self.prompt) :]
        per_token = (scores / new.shape[1] ** self.rules.config.length_penalty).tolist()
        _check(any(map(isnan, per_token)))
        self._ended += [
            (per_token[row], new[row].tolist()) for row, has_ended in enumerate(stops.tolist()) if has_ended
        ]
        self._ended = sorted(self._ended, key=lambda ended: -ended[0])[: self.width]

    def _is_settled(self) -> bool:
        config = self.rules.config
        if len(self._ended) < self.width:
            return False
        may_gain_by_length = config.early_stopping == "never" and config.length_penalty > 0
        length = (config.max_length if may_gain_by_length else self._ids.shape[1]) - len(self.prompt)
        return (
            config.early_stopping is True
            or float(self._scores[0] / length**config.length_penalty) <= self._ended[-1][0]
        )


def _check(has_nan: bool) -> None:
    if has_nan:
        raise PlaitError(
            "The scores of the next token hold NaN. Check the model's weights, or use bf16 in place of fp16."
        )

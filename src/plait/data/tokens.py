"""Records as token ids and labels. Text is tokenized once, and targets follow from character offsets."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from plait.data.batch import NO_TARGET
from plait.data.chats.spans import Span, Spans
from plait.data.chats.template import Template
from plait.data.records import Chat, Document, Ids, Pair, Record
from plait.errors import Refusal


class Tokens(NamedTuple):
    row: np.ndarray
    """`[2, length]`: ids and labels."""
    text: str
    """Of a prompt, as the model is given it."""


class _Text(NamedTuple):
    text: str
    spans: Sequence[Span] = ()
    is_framed: bool = False
    """Whether the tokenizer puts its own marks around it, such as a BOS."""


@dataclass
class Encoder:
    tokenizer: Any
    """`None` if the model has none."""
    vocabulary: int
    adds_eos: bool = True
    """To the completions of plain prompts."""
    remarks: Counter[str] = field(default_factory=Counter)

    def __call__(self, records: Sequence[tuple[str, Record]]) -> Iterator[Tokens]:
        """Each record comes with its place, for messages."""
        texts: list[_Text | None] = []
        for place, record in records:
            with _blaming(place):
                texts.append(None if isinstance(record, Ids) else self._text_of(record))
        encodings = {is_framed: self._encoded(texts, is_framed) for is_framed in (False, True)}
        for (place, record), text in zip(records, texts, strict=True):
            with _blaming(place):
                if text is None:
                    assert isinstance(record, Ids)
                    ids, labels = record.input_ids, record.labels
                    self._check("labels", [label for label in labels if label != NO_TARGET])
                else:
                    ids, labels = self._labelled(record, text, next(encodings[text.is_framed]))
                self._check("input_ids", ids)
            yield Tokens(np.array([ids, labels], dtype="<i4"), text.text if text and _is_prompt(record) else "")

    def _text_of(self, record: Pair | Document | Chat) -> _Text:
        _check_tokenizer(self.tokenizer, needs_eos=not _is_prompt(record))
        if isinstance(record, Document):
            text = _Text(
                (record.lead_in or "") + record.text, is_framed=record.lead_in is None and self._needs_bos(record.text)
            )
        elif isinstance(record, Pair):
            whole = record.prompt + (record.completion or "")
            text = _Text(
                whole, [(len(record.prompt), len(whole))] * (record.completion is not None), self._needs_bos(whole)
            )
            self.remarks["empty"] += record.completion == ""
        elif record.taught is None:
            text = _Text(self._template.render(record.messages, record.options, prompting=True))
        elif record.messages:
            whole, spans, lacks_calls = self._spans.of(record.messages, record.taught, record.options)
            self.remarks["calls"] += lacks_calls
            text = _Text(whole, spans)
        else:
            text = _Text("")
        try:
            text.text.encode()
        except UnicodeEncodeError:
            raise Refusal("the text isn't valid UTF-8, or has half of a character. Save it in UTF-8.") from None
        return text

    def _needs_bos(self, text: str) -> bool:
        return not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))

    def _encoded(self, texts: list[_Text | None], is_framed: bool) -> Iterator[Any]:
        own = [text for text in texts if text and text.is_framed == is_framed]
        return iter(
            self._backend.encode_batch([text.text for text in own], add_special_tokens=is_framed) if own else ()
        )

    def _labelled(self, record: Record, text: _Text, encoding: Any) -> tuple[list[int], list[int]]:
        ids = encoding.ids
        if isinstance(record, Document):
            return (ids := self._of_document(record, encoding)), ids
        if _is_prompt(record):
            return (ids := self._of_prompt(text, encoding)), [NO_TARGET] * len(ids)
        offsets, labels = _offsets_of_text(encoding), [NO_TARGET] * len(ids)
        starts, ends = [start for start, _ in offsets], [end for _, end in offsets]
        for start, end in text.spans:
            start = self._start_of_reply(text.text, start) if end > start else start
            first, stop = bisect_right(ends, start), bisect_left(starts, end) if end < len(text.text) else len(ends)
            labels[first:stop] = ids[first:stop]
            self.remarks["straddling"] += first < stop and starts[first] < start
        if isinstance(record, Pair):
            eos = self.tokenizer.eos_token_id
            if labels[len(offsets) - 1 : len(offsets)] == [eos] or not self.adds_eos:
                return ids[: len(offsets)], labels[: len(offsets)]
            return [*ids[: len(offsets)], eos], [*labels[: len(offsets)], eos]
        return ids, labels

    def _of_document(self, document: Document, encoding: Any) -> list[int]:
        ids, eos = encoding.ids, self.tokenizer.eos_token_id
        if document.lead_in:
            ids = ids[bisect_right([end for _, end in encoding.offsets], len(document.lead_in)) :]
        if document.goes_on:
            return ids[:-1] if ids[-1:] == [eos] and encoding.special_tokens_mask[-1] else ids
        return ids if ids[-1:] == [eos] else [*ids, eos]

    def _of_prompt(self, text: _Text, encoding: Any) -> list[int]:
        """An empty one is the start of a text."""
        if (end := self._start_of_reply(text.text, len(text.text))) < len(text.text):
            encoding = self._backend.encode(text.text[:end], add_special_tokens=text.is_framed)
        ids = encoding.ids[: len(_offsets_of_text(encoding))]
        if not ids and self.tokenizer.bos_token_id is None:
            raise Refusal("the prompt is empty, and the model has no token that begins a text. Give it a word.")
        return ids or [self.tokenizer.bos_token_id]

    def _start_of_reply(self, text: str, end_of_prompt: int) -> int:
        """Where tokens begin with their space, a prompt's last space is the reply's, in training and in generation."""
        is_spaced = end_of_prompt > 1 and text[end_of_prompt - 1] == " " and not text[end_of_prompt - 2].isspace()
        return end_of_prompt - (is_spaced and self._glues_spaces)

    def _check(self, column: str, values: list[int]) -> None:
        if values and not 0 <= min(values) <= max(values) < self.vocabulary:
            wrong = min(values) if min(values) < 0 else max(values)
            remedy = f", or set model.config.vocab_size={wrong + 1}" if wrong > 0 else ""
            raise Refusal(
                f"`{column}` has {wrong}, but the model's token ids run from 0 to {self.vocabulary - 1}. "
                f"Use the model's own tokenizer{remedy}."
            )

    @cached_property
    def _backend(self) -> Any:
        self.tokenizer("")  # which takes off the padding and truncation that its file may have
        return self.tokenizer.backend_tokenizer

    @cached_property
    def _glues_spaces(self) -> bool:
        alone, followed = (self._backend.encode(text, add_special_tokens=False).ids for text in ("on ", "on the"))
        return bool(followed[: len(alone)] != alone)

    @cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer)

    @cached_property
    def _spans(self) -> Spans:
        return Spans(self._template)


def _offsets_of_text(encoding: Any) -> list[tuple[int, int]]:
    """Without the marks that the tokenizer has put at its end."""
    offsets: list[tuple[int, int]] = encoding.offsets
    while len(offsets) > 1 and not offsets[-1][1]:
        offsets.pop()
    return offsets


def _is_prompt(record: Record) -> bool:
    return (isinstance(record, Pair) and record.completion is None) or (
        isinstance(record, Chat) and record.taught is None
    )


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        raise Refusal(f"{place}: {error}") from None


def _check_tokenizer(tokenizer: Any, needs_eos: bool) -> None:
    if tokenizer is None:
        problem = "the model has no tokenizer files. Set tokenizer.name"
    elif needs_eos and tokenizer.eos_token is None:
        problem = "the model's tokenizer has no EOS token to end it with. Set tokenizer.eos_token"
    elif not tokenizer.is_fast:
        problem = "the model's tokenizer can't say where its tokens begin. Add a tokenizer.json"
    else:
        return
    raise Refusal(f"the row is text, but {problem}, or give rows of `input_ids`.")

"""Tokenizes records into ids and labels. Each text is tokenized once, and its targets follow from character offsets."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from tokenizers.models import BPE

from plait.data.batch import NO_TARGET
from plait.data.chats.messages import IMAGE_MARK
from plait.data.chats.template import ChatTemplate, chats_get_special_tokens
from plait.data.chats.transcript import Span, TranscriptRenderer
from plait.data.images.processor import Processor
from plait.data.images.tokens import Expansion, PlacedImage, count_tokens, typed_placeholder
from plait.data.records import Chat, Document, PromptCompletion, Record, TokenIds, images_of
from plait.errors import Refusal, Undecided

WINDOW, OVERLAP = 2**17, 2**11
_SHIFTS = 64
_WORD = re.compile(r"\S")

_START, _END = itemgetter(0), itemgetter(1)


class TokenizedRecord(NamedTuple):
    row: np.ndarray
    """The ids and the labels, as `[2, length]`."""
    text: str
    """A prompt's text as the model is given it, with a placeholder for each image, and "" for other records."""
    images: tuple[PlacedImage, ...] = ()


class _RenderedRecord(NamedTuple):
    """A record's text, with the character spans that are targets."""

    text: str
    spans: Sequence[Span] = ()
    stops: Sequence[tuple[int, str]] = ()
    add_special_tokens: bool = False
    expansion: Expansion | None = None


class Encoding(NamedTuple):
    """The fields of a `tokenizers.Encoding` that plait reads."""

    ids: Any
    offsets: Any
    """Each token's start and end in the text. Both are 0 for a special token that the tokenizer has added."""


@dataclass
class RecordTokenizer:
    """Renders records as text, tokenizes them in batches, and labels their targets."""

    tokenizer: Any
    """It is `None` if the model has no tokenizer."""
    vocabulary: int
    adds_eos: bool = True
    """Whether a completion without a stop token gets an EOS. A reward model's rows don't, as in transformers."""
    date: str | None = None
    """The day that a chat template takes for today."""
    processor: Processor | None = None
    """It is set in a run that has images."""
    image_token: int | None = None
    counts: Counter[str] = field(default_factory=Counter)
    """How many records deserve each kind of warning."""

    def __call__(self, records: Sequence[tuple[str, Record]]) -> Iterator[TokenizedRecord]:
        """Each record comes with its place, for messages."""
        texts: list[_RenderedRecord | None] = []
        for place, record in records:
            with _prefix_errors(place):
                texts.append(None if isinstance(record, TokenIds) else self._render(record))
        encodings = {
            add_special_tokens: self._encode(texts, add_special_tokens) for add_special_tokens in (False, True)
        }
        for (place, record), text in zip(records, texts, strict=True):
            images: tuple[PlacedImage, ...] = ()
            with _prefix_errors(place):
                if text is None:
                    assert isinstance(record, TokenIds)
                    row = np.array([record.input_ids, record.labels], dtype="<i4")
                else:
                    row = self._label(record, text, encoding := next(encodings[text.add_special_tokens]))
                    if text.expansion:
                        images = text.expansion.locate(_text_offsets(encoding), row[0] == self.image_token)
                        row[1, np.r_[tuple(slice(image.start, image.stop) for image in images)]] = NO_TARGET
                    self._check(row, bool(images))
                if self.image_token is not None:
                    self._check_image_tokens(row[0], images)
            shown = text and _is_prompt(record) and (text.expansion.short_text if text.expansion else text.text)
            yield TokenizedRecord(row, shown or "", images)

    def _render(self, record: PromptCompletion | Document | Chat) -> _RenderedRecord:
        _check_tokenizer(self.tokenizer, needs_eos=not _is_prompt(record))
        if not isinstance(record, Document) and record.images:
            record = self._with_placeholders(record)
        if isinstance(record, Document):
            text = _RenderedRecord(
                (record.left_context or "") + record.text,
                add_special_tokens=record.left_context is None and self._needs_bos(record.text),
            )
        elif isinstance(record, PromptCompletion):
            whole = record.prompt + (record.completion or "")
            spans = [] if record.completion is None else [(len(record.prompt), len(whole))]
            text = _RenderedRecord(whole, spans, add_special_tokens=self._needs_bos(whole))
            self.counts["empty"] += record.completion == ""
        elif record.messages:
            text = _RenderedRecord(
                *self._renderer.render(record.messages, record.target_turns, record.options, record.ignored)
            )
            if chats_get_special_tokens(self.tokenizer):
                text = text._replace(add_special_tokens=self._needs_bos(text.text))
        else:
            text = _RenderedRecord("")
        try:
            text.text.encode()
        except UnicodeEncodeError:
            raise Refusal("the text isn't valid UTF-8, or has half of a character. Save it in UTF-8.") from None
        return self._expand(text, record) if images_of(record) else text

    def _with_placeholders(self, record: PromptCompletion | Chat) -> PromptCompletion | Chat:
        """A chat's are written by its template."""
        assert self.processor
        texts = str(record.messages) if isinstance(record, Chat) else record.prompt + (record.completion or "")
        if self.processor.placeholder in texts:
            raise Refusal(typed_placeholder(self.processor.placeholder))
        if isinstance(record, Chat):
            return record
        image_text = self._template.image_text
        completion = record.completion and record.completion.replace(IMAGE_MARK, image_text)
        return replace(record, prompt=record.prompt.replace(IMAGE_MARK, image_text), completion=completion)

    def _expand(self, text: _RenderedRecord, record: Record) -> _RenderedRecord:
        assert self.processor
        expansion = Expansion(text.text, images_of(record), self.processor, self._template.image_text)
        spans = [(expansion.moved(start), expansion.moved(end)) for start, end in text.spans]
        stops = [(expansion.moved(end), token) for end, token in text.stops]
        return _RenderedRecord(expansion.text, spans, stops, text.add_special_tokens, expansion)

    def _needs_bos(self, text: str) -> bool:
        return not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))

    def _encode(self, texts: list[_RenderedRecord | None], add_special_tokens: bool) -> Iterator[Encoding]:
        own = [text.text for text in texts if text and text.add_special_tokens == add_special_tokens]
        return self._encoder(own, add_special_tokens) if own else iter(())

    def _label(self, record: Record, text: _RenderedRecord, encoding: Encoding) -> np.ndarray:
        if isinstance(record, Document):
            return np.stack([self._document_ids(record, encoding)] * 2)
        if _is_prompt(record):
            return _without_targets(self._prompt_ids(text, encoding))
        ids, labels = row = _without_targets(encoding.ids)
        offsets = _text_offsets(encoding)
        for start, end in text.spans:
            start = self._start_of_reply(text.text, start) if end > start else start
            first = bisect_right(offsets, start, key=_END)
            stop = bisect_left(offsets, end, key=_START) if end < len(text.text) else len(offsets)
            labels[first:stop] = ids[first:stop]
            self.counts["straddling"] += bool(
                isinstance(record, PromptCompletion) and first < stop and offsets[first][0] < start
            )
        if not isinstance(record, TokenIds) and record.targets in ("completions", "all"):
            is_added = np.logical_or.accumulate(labels != NO_TARGET) | (record.targets == "all")
            labels[is_added] = ids[is_added]
        for end, token in text.stops:
            labels[bisect_left(offsets, end, key=_START) :][:1] = self.tokenizer.convert_tokens_to_ids(token)
        if not (isinstance(record, PromptCompletion) and self.adds_eos):
            return row
        row, eos = row[:, : len(offsets)], self.tokenizer.eos_token_id
        return row if row[1, -1:].tolist() == [eos] else np.append(row, np.full((2, 1), eos, "<i4"), 1)

    def _document_ids(self, document: Document, encoding: Encoding) -> np.ndarray:
        ids, eos = np.array(encoding.ids, "<i4"), self.tokenizer.eos_token_id
        if document.left_context or document.has_more:
            offsets = _text_offsets(encoding)
            first = bisect_right(offsets, len(document.left_context), key=_END) if document.left_context else 0
            ids = ids[first : len(offsets) if document.has_more else None]
        return ids if document.has_more or ids[-1:].tolist() == [eos] else np.append(ids, np.int32(eos))

    def _prompt_ids(self, text: _RenderedRecord, encoding: Encoding) -> Sequence[int]:
        """An empty prompt becomes the BOS."""
        if (end := self._start_of_reply(text.text, len(text.text))) < len(text.text):
            (encoding,) = self._encoder([text.text[:end]], text.add_special_tokens)
        ids: Sequence[int] = encoding.ids[: len(_text_offsets(encoding))]
        if not len(ids) and self.tokenizer.bos_token_id is None:
            raise Refusal("the prompt is empty, and the model has no token that begins a text. Give it a word.")
        return ids if len(ids) else [self.tokenizer.bos_token_id]

    def _start_of_reply(self, text: str, end_of_prompt: int) -> int:
        """Where tokens begin with their space, a prompt's last space is the reply's, in training and in generation."""
        is_spaced = end_of_prompt > 1 and text[end_of_prompt - 1] == " " and not text[end_of_prompt - 2].isspace()
        return end_of_prompt - (is_spaced and self._has_leading_spaces)

    def _check_image_tokens(self, ids: np.ndarray, images: Sequence[PlacedImage]) -> None:
        """In a run without images, the model reads a typed one as it does any token."""
        if np.count_nonzero(ids == self.image_token) != count_tokens(images):
            self.counts["placeholder"] += 1
            if self.processor:
                raise Refusal(typed_placeholder(self.tokenizer.convert_ids_to_tokens(self.image_token)))

    def _check(self, row: np.ndarray, has_images: bool) -> None:
        """An image token needs no row in the embeddings."""
        if (largest := (row[row != self.image_token] if has_images else row).max(initial=0)) >= self.vocabulary:
            raise Refusal(
                f"the tokenizer gives the id {largest}, but the model's token ids run from 0 to {self.vocabulary - 1}. "
                f"Use the model's own tokenizer, or set model.config.vocab_size={largest + 1}."
            )

    @cached_property
    def _backend(self) -> Any:
        self.tokenizer("")  # which takes off the padding and truncation that its file may have
        return self.tokenizer.backend_tokenizer

    @cached_property
    def _has_leading_spaces(self) -> bool:
        alone, followed = (self._backend.encode(text, add_special_tokens=False).ids for text in ("on ", "on the"))
        return bool(followed[: len(alone)] != alone)

    @cached_property
    def _encoder(self) -> "WindowedEncoder":
        return WindowedEncoder(self._backend)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.date, self.processor.placeholder if self.processor else None)

    @cached_property
    def _renderer(self) -> TranscriptRenderer:
        return TranscriptRenderer(self._template, template_only=not self.adds_eos)


def _without_targets(ids: Sequence[int]) -> np.ndarray:
    row = np.full((2, len(ids)), NO_TARGET, "<i4")
    row[0] = ids
    return row


def _text_offsets(encoding: Encoding) -> Sequence[Span]:
    """Return the offsets without those of the special tokens at the end."""
    offsets: Sequence[Span] = encoding.offsets
    while len(offsets) > 1 and not offsets[-1][1]:
        offsets = offsets[:-1]
    return offsets


def _is_prompt(record: Record) -> bool:
    return (isinstance(record, PromptCompletion) and record.completion is None) or (
        isinstance(record, Chat) and record.target_turns is None
    )


@contextmanager
def _prefix_errors(place: str) -> Iterator[None]:
    try:
        yield
    except Undecided as error:
        raise Undecided(f"{place}: {error}", error.leaving_out) from None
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


class WindowedEncoder:
    """Encodes texts of any length in little memory.

    The tokenizer takes about 150 bytes for each character. So it gets a long text in overlapping windows, which are
    joined where both have the same tokens. The ids are those that it would give the whole text.
    """

    def __init__(self, backend: Any) -> None:
        self._backend, self._is_bpe = backend, isinstance(backend.model, BPE)

    def __call__(self, texts: Sequence[str], add_special_tokens: bool) -> Iterator[Encoding]:
        short = [text for text in texts if len(text) <= WINDOW]
        encodings = iter(self._backend.encode_batch(short, add_special_tokens=add_special_tokens))
        return (
            next(encodings) if len(text) <= WINDOW else self._encode_long(text, add_special_tokens) for text in texts
        )

    def _encode_long(self, text: str, add_special_tokens: bool) -> Encoding:
        start, first, end = 0, 0, _window_end(text, WINDOW)
        done, tokens = [], self._tokens(text, start, end)
        while end < len(text):
            further = _window_end(text, end + WINDOW)
            if join := self._find_join(text, tokens[first:], end, further):
                start, following, last, next_first = join
                done.append(tokens[first : first + last, :3].copy())
                tokens, first, end = following, next_first, further
            else:  # inside a long word that the tokenizer must see whole
                end = _window_end(text, 2 * end - start)
                tokens = self._tokens(text, start, end)
        before, after = self._special_tokens if add_special_tokens else (tokens[:0, :3], tokens[:0, :3])
        whole = np.concatenate([before, *done, tokens[first:, :3], after])
        return Encoding(whole[:, 0], whole[:, 1:])

    def _find_join(
        self, text: str, tokens: np.ndarray, end: int, further: int
    ) -> tuple[int, np.ndarray, int, int] | None:
        """Return the next window's start and tokens, and the index in each window at which they join."""
        if (near := np.searchsorted(tokens[:, 1], end - OVERLAP)) == len(tokens):
            return None
        low, high = end - OVERLAP * 3 // 4, end - OVERLAP // 4
        last, stop = np.searchsorted(tokens[:, 1], (low, high))
        # BPE decides each token by its neighbours, but other models by the whole word.
        if stop == last or not (self._is_bpe or tokens[last, 3] != tokens[stop - 1, 3]):
            return None
        # In a run of one letter, tokens are counted from its start. Some shift puts the next window in step.
        for start in range(tokens[near, 1], min(tokens[near, 1] + _SHIFTS, low)):
            for reach in (end, further):
                following = self._tokens(text, start, reach)
                first = np.searchsorted(following[:, 1], low)
                if not np.array_equal(following[first : first + stop - last, :3], tokens[last:stop, :3]):
                    break
            else:
                return start, following, int(last), int(first)
        return None

    def _tokens(self, text: str, start: int, end: int) -> np.ndarray:
        """Return `[count, 4]`: each token's id, start, end and word."""
        encoding = self._backend.encode(text[start:end], add_special_tokens=False)
        offsets = np.array(encoding.offsets, "<i4").reshape(-1, 2) + np.int32(start)
        return np.column_stack([np.array(encoding.ids, "<i4"), offsets, np.array(encoding.word_ids, "<i4")])

    @cached_property
    def _special_tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that the tokenizer adds before and after a text."""
        encoding = self._backend.encode("a", add_special_tokens=True)
        own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        special = np.array([(token, 0, 0) for token in encoding.ids], "<i4")
        return special[: own[0]], special[own[-1] + 1 :]


def _window_end(text: str, wanted: int) -> int:
    """Extend a window past a run of spaces, whose tokens depend on how the run ends."""
    word = _WORD.search(text, wanted, wanted + WINDOW)
    return min(word.end() if word else wanted, len(text))

"""Records as token ids and labels. Text is tokenized once, and targets follow from character offsets."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from plait.data.batch import NO_TARGET
from plait.data.records import Document, Ids, Pair, Record
from plait.errors import Refusal

_RECORDS_AT_ONCE = 512


def tokenize(records: Iterable[Record], tokenizer: Any | None, block_length: int) -> Iterator[Ids]:
    """Documents are joined by EOS and cut into blocks; what is left at the end makes a shorter one."""
    stream: list[int] = []
    place = ""
    for record, ids, ends in _encoded(iter(records), tokenizer):
        if isinstance(record, Ids):
            yield record
        elif isinstance(record, Pair):
            # A token that spans the boundary holds some of the completion, so it is a target.
            first = next((index for index, end in enumerate(ends) if end > len(record.prompt)), len(ids) - 1)
            yield Ids(record.place, ids, [NO_TARGET] * first + ids[first:])
        elif record.text.strip():
            stream += ids
            place = record.place
            whole = len(stream) - len(stream) % block_length
            for start in range(0, whole, block_length):
                block = stream[start : start + block_length]
                yield Ids(place, block, block)
            del stream[:whole]
    if len(stream) > 1:
        yield Ids(place, stream, stream)


def _encoded(records: Iterator[Record], tokenizer: Any) -> Iterator[tuple[Record, list[int], list[int]]]:
    """Each record with the ids of its text, ending in one EOS, and the offset at which each token ends."""
    while group := list(islice(records, _RECORDS_AT_ONCE)):
        texts = [record for record in group if not isinstance(record, Ids)]
        encodings: Iterator[Any] = iter(())
        if texts:
            _check_tokenizer(tokenizer, texts[0].place)
            strings = [text.text if isinstance(text, Document) else text.prompt + text.completion for text in texts]
            encodings = iter(tokenizer(strings, verbose=False).encodings)
        for record in group:
            if isinstance(record, Ids):
                yield record, [], []
                continue
            encoding = next(encodings)
            ids, ends = encoding.ids, [end for _, end in encoding.offsets]
            ends_in_prompt = isinstance(record, Pair) and ends and 0 < ends[-1] <= len(record.prompt)
            if ids[-1:] != [tokenizer.eos_token_id] or ends_in_prompt:
                ids.append(tokenizer.eos_token_id)
            yield record, ids, ends


def _check_tokenizer(tokenizer: Any, place: str) -> None:
    if tokenizer is None:
        problem = "the model has no tokenizer files. Save a tokenizer into its folder"
    elif tokenizer.eos_token_id is None:
        problem = "the model's tokenizer has no EOS token to end it with. Set eos_token in tokenizer_config.json"
    elif not tokenizer.is_fast:
        problem = "the model's tokenizer can't say where its tokens begin. Add a tokenizer.json"
    else:
        return
    raise Refusal(f"{place}: the row is text, but {problem}, or give rows of `input_ids`.")

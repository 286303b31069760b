"""Decides whether a column that went into no tokens holds content, which must not be dropped unnoticed."""

import re
import shlex
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, Literal

from plait.config.data_formats import COLUMN_NAMES
from plait.data.columns import PREFERENCE, Columns, RowFields, normalize_name
from plait.errors import Undecided, list_some

_ColumnKind = Literal["prompt", "role", "weight", "label", "annotation", "metadata", "unknown"]

_LAST_WORDS: dict[_ColumnKind, str] = {
    "prompt": "context passage paragraph article evidence background hint choice option candidate schema table image",
    "weight": "weight mask margin loss trainable",
    "label": "label",
    "annotation": "meta metadata tag keyword license licence",
    "metadata": "id idx index uid uuid guid key hash sha source src origin dataset subset split config url uri link "
    "path file filename date time timestamp at created updated year language lang locale category type kind class "
    "topic subject domain task level difficulty grade score rating quality version model generator author annotator "
    "name status info note comment remark",
}
_KINDS = {word: kind for kind, words in _LAST_WORDS.items() for word in words.split()}
_PROMPT_ROLES = ("system", "tools", "chat_template_kwargs", "history", "instruction", "input", "images")
_MOST_WORDS_OF_METADATA, _LONGEST_NUMBER = 12, 40
_WORD = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff]|[^\s\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff]+")
_IMAGE_TEXT = re.compile(r"data:image/|.{1,300}\.(jpe?g|png|webp|gif|bmp|tiff?)\Z", re.IGNORECASE)
_IMAGE_BYTES = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP", re.DOTALL)
_ALPACA = "Below is an instruction that describes a task"


def find_lost_columns(fields: RowFields, may_lack_images: bool = False) -> list[str]:
    """Return the unused columns that are neither metadata nor a repeat of what is read.

    With `may_lack_images`, the model takes images and the row has given it none, so no picture counts as metadata.
    """
    values = fields.row.fields
    return [name for name in fields.unused if _is_lost(fields, name) or (may_lack_images and _has_images(values[name]))]


def has_content_beside_text(fields: RowFields) -> bool:
    """Tell whether an unused column is more than metadata, such as a weight."""
    return any(_is_content(fields, name) for name in fields.unused)


def lost_columns_error(fields: RowFields, names: Sequence[str]) -> Undecided:
    """Build the refusal and its remedies. `fields` is the first row that would lose one of `names`."""
    columns, remedy = fields.columns, "To use it, put it into the row with data.transform."
    role = next((role for role in ("instruction", "prompt", "text") if fields.has_read(role)), None)
    if columns.reads == "examples" and normalize_name(names[0]) == "label" and fields.row.fields[names[0]] is False:
        remedy = "To learn from desirable and undesirable rows, set train.objective=kto."
    elif _has_images(fields.row.fields[names[0]]):
        if "images" not in fields:
            remedy = f"To give the model the images in `{names[0]}`, set {_setting('images', names[0])}."
        else:
            remedy = f"To use its images, add them to `{fields.names['images']}` with data.transform."
    elif normalize_name(names[0]) in COLUMN_NAMES["completion"] and (
        reply := {"completion", "output"} & set(fields.schema)
    ):
        remedy = f"To learn `{names[0]}` as the reply, set {_setting(reply.pop(), names[0])}."
    elif role and all(isinstance(text, str) for text in _members(fields.row.fields[names[0]])):
        own = fields.names[role]
        joined = {**columns.named, role: [names[0], *columns.joined.get(own, [own])]}
        if role == "prompt" and normalize_name(names[0]) in COLUMN_NAMES["system"]:
            remedy = f"To make chats of such rows, with a system message, set {_setting('instruction', own)}"
            remedy += " in place of data.columns.prompt." if "prompt" in columns.named else "."
        elif isinstance(fields.row.fields[own], str):
            remedy = f"To put `{names[0]}` before `{own}`, set {_setting(role, joined[role])}, or use data.transform."
    return Undecided(
        f"{fields.row.place}: {list_some([f'`{name[:40]}`' for name in names], 12)} would be left "
        "out, since the row is "
        f"read from {list_some([f'`{name}`' for name in fields.read], 12)}. {remedy}\n"
        f"To train without {'them' if names[1:] else 'it'}, set {ignore_setting(columns, names)}",
        {"ignore": list(names)},
    )


def ignore_setting(columns: Columns, names: Sequence[str]) -> str:
    return _setting("ignore", [*columns.ignored, *names])


def _setting(role: str, names: str | Sequence[str]) -> str:
    listed = [name if re.fullmatch(r"[A-Za-z_]\w*|\d+", name) else repr(name) for name in _members(names)]
    is_plain = listed == list(_members(names))[:1]
    return shlex.quote(f"data.columns.{role}={listed[0] if is_plain else '[' + ','.join(listed) + ']'}")


def _is_lost(fields: RowFields, name: str) -> bool:
    """An objective that gets the columns may use any, but a part of the prompt belongs into the tokens."""
    if fields.columns.are_kept and (_has_ids(fields) or not _is_of_prompt(fields, name)):
        return False
    return _is_content(fields, name)


def _has_ids(fields: RowFields) -> bool:
    return fields.has_read("input_ids") or fields.has_read("prompt_ids")


def _is_of_prompt(fields: RowFields, name: str) -> bool:
    is_chosen = set(fields.schema) <= fields.columns.named.keys()
    may_be_prompt = not is_chosen and normalize_name(name) in (*COLUMN_NAMES["prompt"], "document")
    return (_kind_of(name) == "prompt" or may_be_prompt) and not _is_repeated(fields, name)


def _is_content(fields: RowFields, name: str) -> bool:
    value, kind, columns = fields.row.fields[name], _kind_of(name), fields.columns
    is_document = fields.schema == ("text",)
    if _has_ids(fields):  # text beside ids is what they were made from
        is_per_token = isinstance(value, list) and any(value) and len(value) == len(fields.ids("input_ids"))
        is_implied = normalize_name(name) == "special_tokens_mask" or (
            is_per_token and value == list(range(len(value)))
        )
        affects_loss = (
            kind == "weight"
            or normalize_name(name).startswith("prompt_len")
            or (is_per_token and type(value[0]) is int)
        )
        return columns.reads != "prompts" and affects_loss and not is_implied
    if columns.reads == "prompts":  # rewards get the other columns
        return _is_of_prompt(fields, name)
    if kind == "weight" or (kind == "label" and value is False):
        return True
    if set(fields.schema) <= columns.named.keys():  # the user has chosen
        return kind == "prompt" and not is_document and not _is_repeated(fields, name)
    if name == fields.names.get("rejected"):  # train.objective has chosen
        return False
    if is_document and (
        kind == "label" or normalize_name(name) == "title" or (kind == "unknown" and _has_words(value, 1))
    ):
        return False
    is_to_translate = normalize_name(name) in ("source", "src") and "target" in map(normalize_name, fields.read)
    return kind == "label" or not ((is_metadata(name, value) and not is_to_translate) or _is_repeated(fields, name))


def _has_images(value: Any) -> bool:
    """Judge by a file's name or its first bytes."""
    own = next(iter(_members(value)), None)
    own = (own.get("bytes") or own.get("path")) if isinstance(own, dict) else own
    if isinstance(own, bytes):
        return bool(_IMAGE_BYTES.match(own))
    return isinstance(own, str) and bool(_IMAGE_TEXT.match(own))


def is_metadata(name: str, value: Any) -> bool:
    """Judge a column or a message's key. A list of numbers, or a formula, may well be what a row asks about."""
    kind = _kind_of(name)
    if kind == "metadata":
        is_info = isinstance(value, dict) and normalize_name(name).endswith("info")
        return is_info or _has_words(value, 3 if normalize_name(name) == "task" else _MOST_WORDS_OF_METADATA)
    return kind == "annotation" or (kind == "unknown" and not isinstance(value, list | dict) and _is_number(str(value)))


def _has_words(value: Any, most: int) -> bool:
    """Tell whether no text has more than `most` words. In Chinese, Thai and the like, each character is one."""
    return all(not any(islice(_WORD.finditer(text), most, None)) or _is_number(text) for text in _texts(value))


@lru_cache(maxsize=1024)
def _kind_of(name: str) -> _ColumnKind:
    if any(normalize_name(name) in COLUMN_NAMES[role] for role in _PROMPT_ROLES):
        return "prompt"
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)] or [""]
    if re.fullmatch(r"((choice|option|answer) )?[a-e]", " ".join(words)):
        return "prompt"
    if normalize_name(name) == "train":
        return "weight"
    if any(normalize_name(name) in own for role, own in COLUMN_NAMES.items() if role != "label"):
        return "role"
    return _KINDS.get(words[-1]) or _KINDS.get(words[-1].removesuffix("s"), "unknown")


def _is_repeated(fields: RowFields, name: str) -> bool:
    """Tell whether the columns that are read say the same, as a chat does with the `prompt` beside it."""
    replies = [fields.names.get(role) for role in ("completion", "output", *PREFERENCE)]
    is_of_prompt = _kind_of(name) == "prompt"
    if is_of_prompt and isinstance(own := fields.row.fields[name], list) and any(type(each) is str for each in own):
        return False  # an answer may be an index into these, wherever else their words stand
    values = [fields.row.fields[own] for own in fields.read]
    # A context that is found in the answer isn't in the prompt for that.
    kept = (
        value
        for own, value in zip(fields.read, values, strict=True)
        if not (is_of_prompt and own in replies and isinstance(value, str))
    )
    read, texts = list(_texts(list(kept))), list(_texts(fields.row.fields[name]))
    whole = "\n".join(read)
    if all(_contains(whole, text) for text in set(texts).difference(read)):
        return True
    if name != fields.names.get("text") or len(texts) != 1 or not all(own in texts[0] for own in read):
        return False
    return texts[0].startswith(_ALPACA) or len("".join(texts[0].split())) == len("".join(whole.split()))


def _contains(whole: str, text: str) -> bool:
    return text in whole and (len(text) > 20 or bool(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", whole)))


def _texts(value: Any) -> Iterator[str]:
    """Yield all strings in a value, except the roles of messages."""
    if isinstance(value, dict):
        value = [member for key, member in value.items() if key not in ("role", "from")]
    if isinstance(value, list | tuple):
        for member in value:
            yield from _texts(member)
    elif value is not None and (text := str(value).strip()):
        yield text


def _is_number(text: str) -> bool:
    """Accept any notation of a number, and what spreadsheets put in place of one."""
    notations = r"\W*(\d[\d\s,.']*(e[-+]?\d+)?\W*)?|\d{4}-\d\d-\d\d[\d\stz:.+-]*|true|false|-?inf(inity)?"
    blanks = r"nan?|n/a|null|none|#[\w/]+[!?]?"
    return len(text) <= _LONGEST_NUMBER and bool(re.fullmatch(f"{notations}|{blanks}", text.strip(), re.IGNORECASE))


def _members(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]

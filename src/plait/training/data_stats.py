"""Logs statistics and warnings about a tokenized source, and refuses one that has no usable rows."""

import logging
from typing import Any

from plait.config.data_formats import Reading, RowKind
from plait.data.length_fitter import LengthLimits
from plait.data.store import DataStats
from plait.errors import Refusal, list_some

log = logging.getLogger("plait")

_SMALLER = ". data.image_processor can make images smaller"
_ROWS = {
    "pairs": '"prompt": "...", "chosen": "...", "rejected": "..."',
    "unpaired": '"prompt": "...", "completion": "...", "label": true',
}
_WARNINGS = {
    "overlong": "longer than {lengths}, and {fate}, as at {places}",
    "short": "shorter than data.min_length={lengths.min_length}, and dropped",
    "no_room": f"dropped, since a cut would leave no target beside the images{_SMALLER}",
    "no_completion": "dropped, since a cut would leave none of the completion",
    "placeholder": "whose text has the model's image token, which no image fills",
    "empty": "whose completion is empty, so that the model learns to say nothing",
    "idle": "without a target, and so without effect",
    "equal": "with the same tokens on both sides, and so without effect",
    "chosen": "of preferences, of which sft learns the chosen side. To use both, set train.objective=dpo",
    "straddling": (
        "in which one token spans the prompt's end and the reply's start. It is a target, but the prompt alone ends "
        "in another token: begin the reply with a space, or end the prompt with a newline"
    ),
}


def log_data_stats(name: str, stats: DataStats, reading: Reading, lengths: LengthLimits) -> None:
    counts, reads = stats.counts.copy(), reading.reads
    if reads == "pairs":
        counts["pairs"] = counts.pop("rows", 0) // 2
    if reads == "prompts":
        del counts["idle"]
    sizes = ", ".join(
        format_count(counts[what], what)
        for what in ("pairs", "rows", "tokens", "targets", "images", "image tokens")
        if counts[what]
    )
    if reads == "unpaired":
        sizes += f", {counts['desirable']:,} rows desirable and {counts['undesirable']:,} not"
    dropped = f" data.transform has dropped {counts['dropped']:,}." if counts["dropped"] else ""
    use_of_others = "For rewards" if reads == "prompts" else "Not trained on"
    use_of_others = "For the objective" if reading.keeps_columns else use_of_others
    others = f" {use_of_others}: {list_some(list(stats.unused_columns), 12)}." if stats.unused_columns else ""
    log.info("%s: %s, from %s.%s%s", name, sizes, list_some(list(stats.shapes)), others, dropped)
    fate = "cut" if lengths.overlong == "cut" else "dropped"
    for what, warning in _WARNINGS.items():
        if count := counts[what]:
            text = warning.format(lengths=lengths, fate=fate, places="; ".join(stats.too_long))
            text += _SMALLER * (what == "overlong" and counts["overlong_images"] > counts["no_room"])
            log.warning("%s: %s %s.", name, format_count(count, "rows"), text)


def format_count(count: int, things: str) -> str:
    """Formats a count with its plural noun, as in `1,000 rows` or `1 row`."""
    return f"{count:,} {things.removesuffix('s') if count == 1 else things}"


def check_usable(name: str, stats: DataStats, reads: RowKind, lengths: LengthLimits, needs_targets: bool) -> None:
    """Refuses a source that leaves nothing to train on, and names the cause."""
    counts = stats.counts
    if counts["targets" if needs_targets and reads != "prompts" else "rows"]:
        return
    if counts["short"] and not counts["rows"]:
        cause = f"{counts['short']} are shorter than data.min_length={lengths.min_length}. Lower it"
    elif counts["overlong"]:
        left = "room" if reads == "prompts" else "target"
        remedy = "Raise it" if lengths.given else "Shorten them"
        cause = f"{counts['overlong']} are longer than {lengths}, which leaves no {left}. {remedy}"
        cause += _SMALLER * bool(counts["overlong_images"])
    elif counts["chats"]:
        cause = "none has a target. A chat needs a message of the assistant"
    elif counts["rows"]:
        cause = "none has a target. A row needs a label other than -100 after its first token"
    elif counts["dropped"]:
        cause = "data.transform has dropped them all. It must return each row that is to stay"
    else:
        cause = "it is empty. It takes rows such as {" + _ROWS.get(reads, '"text": "..."') + "}"
    raise Refusal(f"{name} has no usable rows: {cause}.")


def log_default_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        log.info("The model has no chat template, so it gets plait's: `### User`, `### Assistant` and an EOS.")

"""Axolotl's prompt strategies that write plain text, as the arguments of `fill_formats`."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class TextFormat:
    fields: dict[str, list[Any]]
    formats: dict[str, list[Any]]
    defaults: dict[str, Any] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)


class Style(NamedTuple):
    system: str
    with_input: str
    without_input: str


_INSTRUCT = Style(
    "{system}\n\n",
    "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
    "### Instruction:\n{instruction}\n\n### Response:\n",
)
_CHAT = Style("SYSTEM: {system}\n", "USER: {instruction}\n{input}\nASSISTANT:", "USER: {instruction}\nASSISTANT:")
_CHATML = Style(
    "<|im_start|>system\n{system}<|im_end|>\n",
    "<|im_start|>user\n{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
    "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n",
)
_PHI = Style(
    "<|system|>\n{system}<|end|>\n",
    "<|user|>\n{instruction}<|end|>{input}<|assistant|>",
    "<|user|>\n{instruction}<|end|>\n<|assistant|>\n",
)
_ORCA = Style("### System:\n{system}\n", "", "### Human:\n{instruction}\n### Assistant:\n")
_TLDR = Style("", "", "USER: Summarize the following article as a TL;DR.\n{instruction}\nASSISTANT:")
_STYLES = {"": _INSTRUCT, ":instruct": _INSTRUCT, ":chat": _CHAT, ":chatml": _CHATML, ":phi": _PHI}

# Each has the system prompt for a row with an input, and the one for a row without.
_ALPACA = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request.",
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.",
)
_CONCISE = (
    "Below is an instruction from a USER that describes a task, paired with an input that provides further context. "
    "The ASSISTANT writes a response that concisely and appropriately completes the request.\n\n",
    "Below is an instruction from a USER that describes a task. "
    "The ASSISTANT writes a response that appropriately and concisely completes the request.\n\n",
)


def instructions(
    style: Style, columns: dict[str, str], defaults: dict[str, str] | None = None, output: str = "{output}"
) -> TextFormat:
    """`columns` has the column of `instruction` and `output`, and perhaps of `input` and `system`."""
    system = [["system", style.system, ""]] if "system" in columns else []
    turn = ["input", style.with_input, style.without_input] if "input" in columns else style.without_input
    optional = {name: "" for name in ("system", "input") if name in columns} | (defaults or {})
    fields = {name: [column] for name, column in columns.items()}
    return TextFormat(fields, {"prompt": [*system, turn], "completion": [output]}, optional)


def _preceded(style: Style, systems: tuple[str, str]) -> Style:
    with_input, without_input = (style.system.format(system=system) for system in systems)
    return Style("", with_input + style.with_input, without_input + style.without_input)


def _columns(names: str) -> dict[str, str]:
    """`names` has those of the instruction, the output, the input and the system prompt, with a dash for none."""
    pairs = zip(("instruction", "output", "input", "system"), names.split(), strict=False)
    return {name: column for name, column in pairs if column != "-"}


_USUAL, _WITH_SYSTEM = "instruction output input", "instruction output input system"
_IN_ANY_STYLE = {
    "alpaca": (_USUAL, "{output}"),
    "gpteacher": ("instruction response input", "{output}"),
    "oasst": ("INSTRUCTION RESPONSE", "{output}"),
    "jeopardy": ("question answer category", "what is {output}"),
}
_IN_ONE_STYLE = {
    "alpaca_instruct": (_preceded(_INSTRUCT, _ALPACA), _USUAL),
    "alpaca_instruct.load_no_prompt": (_INSTRUCT, _USUAL),
    "alpaca_chat": (_preceded(_CHAT, _ALPACA), _USUAL),
    "alpaca_chat.load_no_prompt": (_CHAT, _USUAL),
    "alpaca_chat.load_concise": (_preceded(_CHAT, _CONCISE), _USUAL),
    "alpaca_chat.load_qa": (_preceded(_CHAT, _CONCISE), "question answer"),
    "alpaca_chat.load_camel_ai": (_preceded(_CHAT, _CONCISE), "message_1 message_2"),
    "alpaca_w_system": (_CHAT, _WITH_SYSTEM),
    "alpaca_w_system.load_chat": (_CHAT, _WITH_SYSTEM),
    "alpaca_w_system.load_instruct": (_INSTRUCT, _WITH_SYSTEM),
    "alpaca_w_system.load_open_orca": (_ORCA, "question response - system_prompt"),
    "alpaca_w_system.load_open_orca_chatml": (_CHATML, "question response - system_prompt"),
    "summarizetldr": (_TLDR, "article summary"),
}

_LLAMA3_TURN = "<|start_header_id|>{}<|end_header_id|>\n\n"
_MARKUPS = {
    "chatml": (_CHATML.system, _CHATML.without_input.replace("{instruction}", "{prompt}"), "<|im_end|>"),
    "llama3": (
        _LLAMA3_TURN.format("system") + "{system}<|eot_id|>",
        _LLAMA3_TURN.format("user") + "{prompt}<|eot_id|>" + _LLAMA3_TURN.format("assistant"),
        "<|eot_id|>",
    ),
}
"""Each has the system's turn, the user's, and the end of a reply."""

_SYSTEM = {"system": ["system"]}
_SIDES = {"chosen": ["chosen"], "rejected": ["rejected"]}
_SIDES_AS_CHATS = {"chosen": [["chosen", 1]], "rejected": [["rejected", 1]]}
_REPLY = {"completion": ["completion"]}
_PAIRED: dict[str, dict[str, Any]] = {
    ".default": _SYSTEM
    | {"prompt": ["prompt", "input", "question", "instruction"]}
    | {side: [side, f"{side}_response"] for side in _SIDES},
    ".icr": _SYSTEM | {"prompt": ["input"]} | _SIDES,
    ".intel": _SYSTEM | {"prompt": ["question"]} | _SIDES,
    ".prompt_pairs": _SYSTEM | {"prompt": ["prompt"]} | _SIDES,
    ".ultra": {**_SYSTEM, "prompt": ["prompt"], **_SIDES_AS_CHATS},
    ".argilla_chat": {"prompt": [["chosen", 0]]} | _SIDES_AS_CHATS,
}
_UNPAIRED: dict[str, dict[str, Any]] = {
    ".argilla": _SYSTEM | {"prompt": ["instruction"]} | _REPLY,
    ".intel": _SYSTEM | {"prompt": ["question"]} | _REPLY,
    ".prompt_pairs": _SYSTEM | {"prompt": ["prompt"]} | _REPLY,
    ".ultra": _SYSTEM | {"prompt": ["prompt"]} | _REPLY,
    ".argilla_chat": {"prompt": [["completion", 0]], "completion": [["completion", 1]]},
}


def _marked_up(markup: str, fields: dict[str, Any]) -> TextFormat:
    system, user, end = _MARKUPS[markup]
    replies = {name: [f"{{{name}}}{end}"] for name in fields if name not in ("system", "prompt")}
    prompt = [["system", system, ""], user] if "system" in fields else [user]
    kept = {"label": "label"} if "completion" in fields else {}
    return TextFormat(fields, {"prompt": prompt, **replies}, {"system": ""}, kept)


TEXT_FORMATS = {
    "sft": {
        name + suffix: instructions(_preceded(style, _ALPACA), _columns(columns), output=output)
        for name, (columns, output) in _IN_ANY_STYLE.items()
        for suffix, style in _STYLES.items()
    }
    | {name: instructions(style, _columns(columns)) for name, (style, columns) in _IN_ONE_STYLE.items()},
    **{
        objective: {markup + name: _marked_up(markup, own) for markup in _MARKUPS for name, own in table.items()}
        for objective, table in (("dpo", _PAIRED), ("kto", _UNPAIRED))
    },
}
"""For each objective, the format of each `type`."""

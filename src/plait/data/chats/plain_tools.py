"""Teaches a chat template that knows no tools a plain way to write them, so that an export prompts as training did."""

from typing import Any

from plait.data.chats.messages import make_message
from plait.data.chats.template import PLACEHOLDER, QUESTION, ChatTemplate, make_tool_call, make_tool_result, with_head

_START = """\
{%- set plain = namespace(chat=[], lines=[]) %}
{%- set questions = messages | selectattr("role", "eq", "user") | list %}
{%- set in_parts = questions and questions[0].content is not string %}
"""

_CALLS_AND_RESULTS = """\
{%- for message in messages %}
    {%- if message.role == "tool" or message.tool_calls %}
        {%- set text = message.content if message.content is string else (message.content or []) | join("", "text") %}
        {%- if message.role == "tool" %}
            {%- set plain.lines = plain.lines + ["<result>" ~ text ~ "</result>"] %}
        {%- else %}
            {%- set plain.lines = [text] if text else [] %}
            {%- for call in message.tool_calls %}
                {%- set call = {"name": (call.function or call).name, "arguments": (call.function or call).arguments} %}
                {%- set plain.lines = plain.lines + ["<tool_call>" ~ call | tojson ~ "</tool_call>"] %}
            {%- endfor %}
        {%- endif %}
        {%- if message.role != "tool" or loop.last or loop.nextitem.role != "tool" %}
            {%- set text = plain.lines | join("\\n") %}
            {%- set plain.chat = plain.chat + [{
                "role": "user" if message.role == "tool" else message.role,
                "content": [{"type": "text", "text": text}] if in_parts else text
            }] %}
            {%- set plain.lines = [] %}
        {%- endif %}
    {%- else %}
        {%- set plain.chat = plain.chat + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = plain.chat %}
"""

_LIST = """\
{%- if tools %}
    {%- set listing %}
        {{- "You can call these tools:" }}
        {%- for tool in tools %}
            {%- set tool = tool.function or tool %}
            {%- set parameters = tool.parameters or {} %}
            {{- "\\n" ~ tool.name ~ ": " ~ tool.description }}
            {%- for name, own in (parameters.properties or {}).items() %}
                {%- set schema = dict(own.items() | rejectattr("0", "eq", "description")) %}
                {{- "\\n- " ~ name ~ " (" ~ (own.type if schema | length == 1 and own.type else schema | tojson) }}
                {{- ("" if name in (parameters.required or []) else ", optional") ~ "): " ~ own.description }}
            {%- endfor %}
        {%- endfor %}
        {{- HOW_TO_CALL }}
    {%- endset %}
    {%- if HAS_SYSTEM and messages[0].role != "system" %}
        {%- set content = [{"type": "text", "text": listing}] if in_parts else listing %}
        {%- set messages = [{"role": "system", "content": content}] + messages %}
    {%- else %}
        {%- set listing, content = listing ~ "\\n\\n", messages[0].content %}
        {%- set content = listing ~ content if content is string else [{"type": "text", "text": listing}] + content %}
        {%- set messages = [dict(messages[0], content=content)] + messages[1:] %}
    {%- endif %}
    {%- set tools = none %}
{%- endif %}
"""
_HOW_TO_CALL = '\nCall one with <tool_call>{"name": ..., "arguments": {...}}</tool_call>'

SOME_TOOL = {
    "type": "function",
    "function": {
        "name": "look",
        "description": PLACEHOLDER,
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}


def add_plain_tools(tokenizer: Any) -> bool:
    """Puts before the template what it lacks: the list of tools, and calls and results. Tells whether it lacked any."""
    template, options = ChatTemplate(tokenizer), {"tools": [SOME_TOOL]}
    has_list = PLACEHOLDER in template.try_render([QUESTION], options)
    call, result = make_tool_call({"key": f"{PLACEHOLDER}call"}), make_tool_result(f"{PLACEHOLDER}result")
    text = template.try_render([QUESTION, call, result], options)
    has_calls = f"{PLACEHOLDER}call" in text and f"{PLACEHOLDER}result" in text
    if has_list and has_calls:
        return False
    has_system = PLACEHOLDER in template.try_render([make_message("system", PLACEHOLDER), QUESTION], {})
    listing = _LIST.replace("HAS_SYSTEM", str(has_system)).replace(
        "HOW_TO_CALL", repr("" if has_calls else _HOW_TO_CALL)
    )
    head = _START + ("" if has_calls else _CALLS_AND_RESULTS) + listing
    tokenizer.chat_template = with_head(tokenizer.chat_template, head)
    return True

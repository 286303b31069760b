"""A tool and a reward for examples/tools.yaml."""

import re
import zlib


def room(guest: str) -> int:
    """Finds a guest's room.

    Args:
        guest: The name.
    """
    return 100 + zlib.crc32(guest.encode()) % 900


def right_room(completions, guest):
    """The last reply must give the guest's room, and no other number. Only the tool knows it."""
    numbers = [re.findall(r"\d+", messages[-1]["content"]) for messages in completions]
    return [float(found == [str(room(name))]) for found, name in zip(numbers, guest, strict=True)]


def with_example(row):
    """Puts a worked example before the question. With it, the untrained model calls the tool now and then."""
    call = {"type": "function", "function": {"name": "room", "arguments": {"guest": "Tom"}}}
    messages = [
        {"role": "user", "content": "Which room is Tom in?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": str(room("Tom"))},
        {"role": "assistant", "content": f"Room {room('Tom')}."},
        {"role": "user", "content": row["question"]},
    ]
    return {"messages": messages, "guest": row["guest"]}

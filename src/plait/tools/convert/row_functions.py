"""The transforms that converted recipes of TRL and LlamaFactory use. Each is copied alone into the recipe's file."""

from typing import Any


def sample_rows(row: dict[str, Any], share: float) -> dict[str, Any] | None:
    """Keeps a share of the rows, chosen by their content."""
    from hashlib import sha256

    return row if int.from_bytes(sha256(ascii(row).encode()).digest()[:8]) < share * 2**64 else None


def add_system(row: dict[str, Any], system: str) -> dict[str, Any]:
    """Gives a system prompt to the rows that have none."""
    return row | {"system": row.get("system") or system}


def llamafactory_row(
    row: dict[str, Any],
    columns: dict[str, str],
    tags: dict[str, str] | None = None,
    system: str = "",
    media_dir: str = "",
    drop_thoughts: bool = False,
) -> dict[str, Any] | None:
    """Reads a row as its entry in dataset_info.json says: as ShareGPT's if there are `tags`, and else as Alpaca's."""
    import re
    from pathlib import Path

    from plait import Refusal

    def column(role: str) -> Any:
        if role in columns and columns[role] not in row and role in ("prompt", "response", "messages", "chosen"):
            raise Refusal(f"The row has no `{columns[role]}`, which dataset_info.json names as its {role}.")
        return row.get(columns.get(role, ""))

    def message(role: str | None, content: Any) -> dict[str, Any]:
        if drop_thoughts and role == "assistant" and isinstance(content, str):
            content = re.sub(r"<think>.*?</think>", "", content, flags=re.DOTALL).lstrip("\n")
        return {"role": role, "content": content}

    def turn(given: Any) -> dict[str, Any]:
        if not tags or isinstance(given, str):
            return message("assistant", given)
        if not isinstance(given, dict) or tags["role"] not in given:
            raise Refusal(f"A message has no `{tags['role']}`, which dataset_info.json names as its role_tag.")
        speakers = {"user": "user", "assistant": "assistant", "system": "system"}
        speakers |= {"observation": "tool", "function": "function_call"}
        role = next((role for tag, role in speakers.items() if tags.get(tag) == given[tags["role"]]), None)
        calls = {"tool_calls": given["tool_calls"]} if given.get("tool_calls") else {}
        return message(role, given.get(tags["content"])) | calls

    is_pair = "chosen" in columns
    if tags:
        messages = [turn(given) for given in column("messages") or ()]
    else:
        messages = [
            message(role, text)
            for pair in column("history") or ()
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        messages.append(message("user", "\n".join(str(text) for text in map(column, ("prompt", "query")) if text)))
        messages += [] if is_pair else [turn(column("response"))]
    system = (
        messages.pop(0)["content"] if messages and messages[0]["role"] == "system" else column("system")
    ) or system
    # LlamaFactory skips a chat whose speakers don't take turns, or that ends with the wrong one.
    sides = {"user": "q", "tool": "q", "assistant": "a", "function_call": "a"}
    order = "".join(sides.get(own["role"], "?") for own in messages if own["role"] != "tool")
    if any(own["role"] == "tool" for own in messages):
        order = re.sub("a+", "a", order)
    if not re.fullmatch("(qa)*q" if is_pair else "(qa)+", order) or any(own["role"] is None for own in messages):
        return None
    if is_pair:
        result = {"prompt": messages, **{side: [turn(column(side))] for side in ("chosen", "rejected")}}
    elif "kto_tag" in columns:
        result = {"prompt": messages[:-1], "completion": messages[-1:], "label": column("kto_tag")}
    else:
        result = {"messages": messages}
    images = column("images") or []
    images = [
        str(Path(media_dir, image)) if media_dir and isinstance(image, str) else image
        for image in (images if isinstance(images, list) else [images])
    ]
    return result | {
        key: own for key, own in (("system", system), ("tools", column("tools")), ("images", images)) if own
    }


def llamafactory_v1_row(row: dict[str, Any], converter: str | None, root: str) -> dict[str, Any]:
    """Reads Alpaca's rows, whose two texts v1 joins with nothing, or v1's own, whose parts have `type` and `value`."""
    import json
    from pathlib import Path

    def message(given: dict[str, Any]) -> dict[str, Any]:
        own: dict[str, Any] = {"role": given["role"], "content": []}
        for part in given["content"]:
            kind, value = part["type"], part["value"]
            if kind == "tool_call":
                own.setdefault("tool_calls", []).append({"type": "function", "function": json.loads(value)})
            elif kind == "image_url":
                own["content"].append({"type": "image", "path": str(Path(root, value))})
            else:
                own["content"].append({"type": kind, "text": value})
        return own | ({"weight": given.get("loss_weight", 1)} if given["role"] == "assistant" else {})

    kept = {key: row[key] for key in ("system", "tools", "images") if row.get(key)}
    if converter == "alpaca":
        return kept | {
            "instruction": (row.get("instruction") or "") + (row.get("input") or ""),
            "output": row["output"],
        }
    names = {"messages": "messages", "chosen_messages": "chosen", "rejected_messages": "rejected"}
    return kept | {name: [message(own) for own in row[key]] for key, name in names.items() if key in row}

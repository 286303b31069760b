"""The functions that converted recipes name in `data.transform`. Each is copied into a file, so it stands alone.

A row that lacks a function's columns stays as it is, so that a recipe can be tried on other data.
"""

from typing import Any

Row = dict[str, Any]


def fill_formats(
    row: Row, fields: dict[str, list[Any]], defaults: Row, formats: dict[str, list[Any]], kept: dict[str, str]
) -> Row:
    """Makes each column in `formats` of its pieces. A piece `[name, a, b]` is `a` if that field has text, else `b`.

    A field is read from the first of its places that the row has. The place `[column, n]` is the text of a message.
    """

    def read(place: Any) -> Any:
        if isinstance(place, str):
            return row.get(place)
        messages = row.get(place[0])
        return messages[place[1]]["content"] if isinstance(messages, list) else None

    values = {
        name: next((value for value in map(read, places) if value is not None), defaults.get(name))
        for name, places in fields.items()
    }
    if any(value is None or isinstance(value, list | dict) for value in values.values()):
        return row

    def fill(piece: Any) -> str:
        text: str = piece if isinstance(piece, str) else piece[1] if values[piece[0]] else piece[2]
        return text.format(**values)

    made = {column: "".join(map(fill, pieces)) for column, pieces in formats.items()}
    return made | {column: row.get(source) for column, source in kept.items()}


def rename_messages(
    row: Row, columns: dict[str, str], keys: dict[str, str], roles: dict[str, str], drop_system: bool
) -> Row:
    """Gives the columns, the keys of messages and the roles plait's names. Each mapping is from the data's to those.

    Of `chosen` and `rejected` only the last message counts. Without a `prompt`, it is what comes before in `chosen`.
    """
    import json

    def rename(message: Row) -> Row:
        new = {keys[key]: value for key, value in message.items() if key in keys and value is not None}
        new = {key: value for key, value in message.items() if key not in keys} | new
        return new | {"role": roles.get(new["role"], new["role"])} if "role" in new else new

    def as_messages(value: Any, speaker: str) -> list[Row]:
        if isinstance(value, str):
            return [{"role": speaker, "content": value}]
        return [rename(message) for message in ([value] if isinstance(value, dict) else value)]

    made = {name: row[column] for column, name in columns.items() if row.get(column) is not None}
    if not made.keys() >= set(columns.values()) - {"system", "tools", "images", "image"}:
        return row
    if "messages" in made:
        given = made["messages"]
        messages = as_messages(json.loads(given) if isinstance(given, str) else given, "user")
        if drop_system:
            made.pop("system", None)
            messages = messages[1:] if messages and messages[0].get("role") == "system" else messages
        return made | {"messages": messages}
    chosen, rejected = (as_messages(made[side], "assistant") for side in ("chosen", "rejected"))
    prompt = as_messages(made["prompt"], "user") if "prompt" in made else chosen[:-1]
    return made | {"prompt": prompt, "chosen": chosen[-1:], "rejected": rejected[-1:]}


def call_strategy(row: Row, file: str, name: str) -> Row:
    """Runs a prompt strategy that was written for Axolotl. It gets `None` for Axolotl's config."""
    import runpy

    loaded = vars(call_strategy)
    if (file, name) not in loaded.setdefault("strategies", {}):
        loaded["strategies"][file, name] = runpy.run_path(file)[name](None)
    strategy = loaded["strategies"][file, name]
    transform, options = strategy if isinstance(strategy, tuple) else (strategy, {})
    removed = options.get("remove_columns", [])
    others = {column: value for column, value in row.items() if removed != "__all__" and column not in removed}
    return others | dict(transform(row))

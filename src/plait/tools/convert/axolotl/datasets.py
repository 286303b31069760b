"""Carries over Axolotl's data sets: where their rows are, how they are read, and how long they may be."""

import os
from dataclasses import asdict
from string import Formatter
from typing import Annotated, Any

from pydantic import BeforeValidator

from plait.config.data_formats import file_format
from plait.config.values import absolute_unless_on_hub, as_list
from plait.tools.convert.axolotl.prompts import TEXT_FORMATS, Style, TextFormat, instructions
from plait.tools.convert.axolotl.transforms import call_strategy, fill_formats, rename_messages
from plait.tools.convert.core import (
    FILE_LOADERS,
    ConfigEntry,
    ForeignConfig,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    RecipeDraft,
)
from plait.tools.convert.parsing import quote
from plait.tools.convert.training_arguments import carry_streaming

Texts = Annotated[list[str], BeforeValidator(as_list)]
"""A list, or a single text, which may have commas and spaces in it."""
Source = dict[str, Any]

_OVERLONG = {"drop": "drop", "truncate": "cut", "raise": "error"}
_LIMITS = "sequence_len min_sample_len excess_length_strategy"
_ROLES = {"human": "user", "gpt": "assistant"}
_NATIVE_KEYS = {("from", "role"), ("value", "content"), ("thinking", "reasoning_content")}
"""plait reads these keys of a message as they are."""
_REFUSED = {
    "plait trains on each reply, with its stop token": "train_on_eos=turn train_on_eot=turn",
    "plait trains on whole messages": "message_field_training_detail",
    "take a slice instead, such as split: train[:10%]": "shards=1",
    "plait has no such feature": "input_transform logprobs_field",
}
_NO_EFFECT = {
    "plait tells a file's format by its name": "ds_type",
    "plait runs no data set's own code": "trust_remote_code",
    "plait tokenizes in bounded memory": "preprocess_shards shards_idx",
    "plait finds a reply's reasoning, and passes it as the template expects": "split_thinking template_thinking_key",
    "Axolotl ignores it for this type": "field field_* text_column message_* roles* drop_system_message input_format "
    "temperature",
}


def carry_data(draft: RecipeDraft, config: ForeignConfig) -> None:
    """Call it once the objective is set."""
    is_pretraining = bool(config.written("pretraining_dataset"))
    if isinstance(config.written("pretraining_dataset"), str):
        name = config.read(str, "pretraining_dataset")
        train = [{"path": _path(draft, name, "data.train"), "columns": {"text": "text"}}]
    else:
        entries = entries_of(config, "pretraining_dataset" if is_pretraining else "datasets")
        if is_pretraining and entries[1:]:
            draft.notes.append("Axolotl reads only the first pretraining_dataset. This recipe mixes all of them.")
        train = [source for entry in entries for source in _sources(draft, entry, "data.train", is_pretraining)]
    if is_pretraining:
        entries_of(config, "datasets")
        config.drop({"Axolotl reads only pretraining_dataset": "datasets val_set_size"})
    tests = [source for entry in entries_of(config, "test_datasets") for source in _sources(draft, entry, "data.eval")]
    are_texts = ["text" in source.get("columns", {}) for source in train]
    _share_transform(draft, [*train, *tests])
    draft.set("data.train", train or None)
    draft.set("data.eval", tests or None)
    if not (tests or is_pretraining):
        draft.carry_held_out(config.read(NonNegativeFloat, "val_set_size"))
    config.drop({"test_datasets is evaluated": "val_set_size"})
    _carry_reading(draft, config, is_text=bool(train) and all(are_texts))
    if any(are_texts):
        _carry_texts(draft, config, is_pretraining)
    streaming = config.read(bool, "streaming")
    streaming.value = streaming.value or is_pretraining
    carry_streaming(draft, config, streaming)


def _carry_texts(draft: RecipeDraft, config: ForeignConfig, is_pretraining: bool) -> None:
    """Axolotl keeps documents apart and splits the long ones. Only under `pretraining_dataset` may it do otherwise."""
    packing, apart = config.read(bool, "sample_packing"), config.read(bool, "pretrain_multipack_attn")
    concatenation = config.read(bool, "pretraining_sample_concatenation")
    if is_pretraining and (apart.value is False if packing.value else concatenation.value):
        draft.set("data.join_texts", True, apart if packing.value else concatenation)
        return
    draft.set("data.join_texts", False)
    if packing.value or not is_pretraining:
        draft.set("data.split_texts", True)


def entries_of(config: ForeignConfig, key: str) -> list[ForeignConfig]:
    """Axolotl takes a single `pretraining_dataset` without a list around it."""
    return [config.section(key)] if isinstance(config.written(key), dict) else config.sections(key)


def _carry_reading(draft: RecipeDraft, config: ForeignConfig, is_text: bool) -> None:
    length = config.read(PositiveInt, "sequence_len")
    overlong = config.read_choice(_OVERLONG, "excess_length_strategy")
    if draft.settings.get("train.objective") == "grpo":
        config.drop({"Axolotl limits only GRPO's completions": _LIMITS})
    elif config.read(bool, "skip_prepare_dataset").value and not is_text:
        config.drop({"under skip_prepare_dataset, Axolotl limits no row": _LIMITS})
    else:
        draft.carry("data.max_length", length)
        draft.set("data.overlong", None if is_text else overlong.or_default("drop"), overlong)
        overlong.drop("a long text is split or cut anyway")
        shortest = config.read(NonNegativeInt, "min_sample_len")
        draft.carry_switch("data.min_length", shortest, shortest.value)
    on_inputs = config.read(bool, "train_on_inputs")
    if on_inputs.value and not is_text and "train.objective" not in draft.settings:
        draft.set("data.targets", "all", on_inputs)
    on_inputs.drop("it changes nothing for such rows" if on_inputs.value else "turned off")
    draft.carry_switch("data.deduplicate", config.read(bool, "dataset_exact_deduplication"))
    draft.carry_switch("data.shuffle", config.read(bool, "curriculum_sampling"), False)


def _share_transform(draft: RecipeDraft, sources: list[Source]) -> None:
    """One for all sources goes into `data.transform`, where it stays when `data.train` is overridden."""
    if len(transforms := {source.get("transform") for source in sources}) == 1:
        draft.set("data.transform", transforms.pop())
        for source in sources:
            source.pop("transform", None)


def _sources(draft: RecipeDraft, entry: ForeignConfig, key: str, is_pretraining: bool = False) -> list[Source]:
    """An entry gives a source for each of its `name`s."""
    path, files, names = entry.read(str, "path"), entry.read(Texts, "data_files"), entry.read(Texts, "name")
    if not path.value:
        draft.refusals.append(f"{quote('.'.join(entry.prefix))} has no path")
        return []
    paths = [_path(draft, path, key)]
    names_of_files = [_path(draft, files, key, name) for name in files.value or ()]
    if names_of_files and (path.value in FILE_LOADERS or os.path.isabs(absolute_unless_on_hub(path.value))):  # noqa: PTH117
        paths, names_of_files = names_of_files, []  # Axolotl looks for them from the working folder
    is_file = bool(files.value or file_format(path.value))
    split, revision, skip = entry.read(str, "split"), entry.read(str, "revision"), entry.read(NonNegativeInt, "skip")
    chosen = split.value or ("test" if key == "data.eval" and not is_file else "")
    if is_file:  # the datasets library calls any file's rows train
        chosen = chosen.removeprefix("train")
    source = {"split": chosen + (f"[{skip.value}:]" if skip.value else ""), "revision": revision.value}
    source |= {"data_files": names_of_files} | _reading(draft, entry, is_pretraining)
    draft.refuse_changes(entry, _REFUSED)
    for each in (split, revision, skip, names):
        each.mapped_to.append(key)
    entry.drop(_NO_EFFECT)
    sources = ({"path": own, "config": name, **source} for own in paths for name in names.value or [None])
    return [{name: value for name, value in each.items() if value} for each in sources]


def _path(draft: RecipeDraft, entry: ConfigEntry, key: str, path: str | None = None) -> str:
    """A URL may hold a password or a signature, so it isn't quoted."""
    path = path or entry.value
    entry.mapped_to.append(key)
    if "://" in path:
        draft.refusals.append(f"{entry.key} is a URL: plait reads files and hub names. Download it, and give its path")
    return path


def _reading(draft: RecipeDraft, entry: ForeignConfig, is_pretraining: bool) -> Source:
    """Returns the `columns` or the `transform` that stand for an entry's `type`."""
    objective = draft.settings.get("train.objective", "sft")
    if isinstance(entry.written("type"), dict):
        read = _own_instructions if objective == "sft" else _own_preferences
        return _with_formats(draft, read(draft, entry.section("type")))
    kind = entry.read(str, "type")
    name = (kind.value or "pretrain" * is_pretraining).removesuffix(".load")
    if not name:  # the rows are tokenized, or have TRL's columns
        return {}
    kind.mapped_to.append("the reading of its rows")
    if objective in ("dpo", "kto", "orpo") and "." not in name:
        name += ".default"
    if text_format := TEXT_FORMATS.get(objective, {}).get(name):
        return _with_formats(draft, text_format)
    match objective, name:
        case "sft", "completion" | "pretrain":
            if name == "pretrain":
                draft.notes.append("Where a long text is split, its rows don't overlap. Axolotl's share 256 tokens.")
            return {"columns": {"text": _text(entry, "field" if name == "completion" else "text_column", "text")}}
        case "sft", "chat_template":
            return _chats(draft, entry)
        case "dpo", "chat_template.default":
            return _preferences(draft, entry, {_text(entry, "field_messages", "messages"): "prompt"})
        case "dpo", "chat_template.argilla_chat":
            return _preferences(draft, entry, {})
        case "orpo", "chat_template.argilla":
            return _preferences(draft, entry, {"system": "system"})
        case "reward", "bradley_terry.chat_template":
            return _preferences(draft, entry, {"input": "prompt", "system": "system"})
        case _, "passthrough.default":
            return {}
    if objective != "sft" and (file := find_module(entry, name)):
        draft.notes.append(f"{quote(name)} is called with None for Axolotl's config, and without a tokenizer.")
        return {"transform": draft.code.transform(call_strategy, file=file, name=name.rpartition(".")[2])}
    own = "" if objective == "sft" else ", and no such Python file is here"
    draft.refuse(kind, f"plait has no such prompt strategy{own}. Remove the type, and write it as data.transform")
    entry.drop({"its type is refused": "*"})
    return {}


def find_module(config: ForeignConfig, dotted_name: str) -> str | None:
    """Returns the file of the user's `module.function`."""
    module = dotted_name.rpartition(".")[0]
    file = config.find(module.replace(".", "/") + ".py") if module else None
    return str(file.absolute()) if file else None


def _text(section: ForeignConfig, key: str, default: str, *aliases: str) -> str:
    entry = section.read(str, key, *aliases)
    entry.mapped_to.append("the reading of its rows")
    return str(default if entry.written is None else entry.written)


def _with_formats(draft: RecipeDraft, text_format: TextFormat) -> Source:
    return {"transform": draft.code.transform(fill_formats, **asdict(text_format))}


def _format(draft: RecipeDraft, section: ForeignConfig, key: str, default: str, names: str) -> str:
    """Reads a format string that may have the fields `names`."""
    text, allowed = _text(section, key, default), {(None, None), *((name, "") for name in names.split())}
    try:
        is_valid = all((name, spec) in allowed for _, name, spec, _ in Formatter().parse(text))
    except ValueError:
        is_valid = False
    if not is_valid:
        fields = " and ".join(f"{{{name}}}" for name in names.split())
        draft.refuse(section.read(str, key), f"it may have only {fields}. Write other braces twice")
    return text


def _own_instructions(draft: RecipeDraft, section: ForeignConfig) -> TextFormat:
    style = Style(
        _format(draft, section, "system_format", "{system}", "system"),
        _format(draft, section, "format", "{instruction} {input} ", "instruction input"),
        _format(draft, section, "no_input_format", "{instruction} ", "instruction"),
    )
    columns = {name: _text(section, f"field_{name}", name) for name in ("instruction", "output", "input", "system")}
    return instructions(style, columns, {"system": _text(section, "system_prompt", ""), "output": ""})


def _own_preferences(draft: RecipeDraft, section: ForeignConfig) -> TextFormat:
    is_unpaired = draft.settings["train.objective"] == "kto"
    texts = ("prompt", "completion") if is_unpaired else ("prompt", "chosen", "rejected")
    fields = {name: [_text(section, f"field_{name}", name)] for name in ("system", *texts)}
    formats = {
        name: [_format(draft, section, f"{name}_format", f"{{{name}}}", "prompt system" if name == "prompt" else name)]
        for name in texts
    }
    kept = {"label": _text(section, "field_label", "label")} if is_unpaired else {}
    return TextFormat(fields, formats, {"system": ""}, kept)


def _message_names(entry: ForeignConfig) -> tuple[dict[str, str], dict[str, str]]:
    """Returns how the keys of a message are renamed, and how its role is."""
    section, mappings = "message_property_mappings", entry.read_free("message_property_mappings")
    roles = entry.read_free("roles")
    for each in (mappings, roles):
        each.mapped_to.append("the reading of its rows")
        if not isinstance(each.written or {}, dict):
            raise entry.refusal(each, "input should be a section with keys")
    names = {name: _text(entry, f"message_field_{name}", name) for name in ("role", "content")}
    names |= {"reasoning_content": _text(entry, "field_thinking", "reasoning_content")}
    names |= {"training": _text(entry, "message_field_training", "training")}
    names |= entry.written(section) or {}
    keys = {str(key): name for name, key in names.items() if key and key != name}
    speakers = {str(own): role for role, listed in (roles.written or {}).items() for own in as_list(listed)}
    return keys, {own: role for own, role in speakers.items() if own != role} or _ROLES


def _chats(draft: RecipeDraft, entry: ForeignConfig) -> Source:
    keys, roles = _message_names(entry)
    trained = entry.read(Texts, "roles_to_train")
    if trained.value and {(_ROLES | roles).get(role, role) for role in trained.value} != {"assistant"}:
        draft.refuse(trained, "plait trains on the assistant's replies, or with train_on_inputs on all tokens")
    trained.drop("plait does that anyway")
    columns = {_text(entry, f"field_{name}", name): name for name in ("messages", "tools", "system")}
    drop_system = entry.read(bool, "drop_system_message")
    drop_system.mapped_to.append("the reading of its rows")
    if drop_system.value or not (keys.items() <= _NATIVE_KEYS and roles.items() <= _ROLES.items()):
        arguments = {"columns": columns | {"images": "images", "image": "image"}, "keys": keys, "roles": roles}
        return {"transform": draft.code.transform(rename_messages, **arguments, drop_system=bool(drop_system.value))}
    return {"columns": {name: column for column, name in columns.items() if name == "messages" or name != column}}


def _preferences(draft: RecipeDraft, entry: ForeignConfig, columns: dict[str, str]) -> Source:
    keys, roles = _message_names(entry)
    columns |= {_text(entry, f"field_{side}", side): side for side in ("chosen", "rejected")}
    return {
        "transform": draft.code.transform(rename_messages, columns=columns, keys=keys, roles=roles, drop_system=False)
    }

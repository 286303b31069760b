"""Turns LlamaFactory's data sets, which its dataset_info.json describes, and its templates into a recipe's."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from plait.tools.convert.core import (
    ConfigEntry,
    ForeignConfig,
    Names,
    NonNegativeFloat,
    PositiveInt,
    RecipeDraft,
)
from plait.tools.convert.parsing import quote, read_tree
from plait.tools.convert.row_functions import add_system, llamafactory_row

_INFO, _REMOTE = "dataset_info.json", "REMOTE:"
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output"}
_ROLES = {
    "alpaca": "prompt query response history system tools images chosen rejected kto_tag",
    "sharegpt": "messages system tools images chosen rejected kto_tag",
}
_TAGS = {"role": "from", "content": "value", "user": "human", "assistant": "gpt", "system": "system"}
_TAGS |= {"observation": "observation", "function": "function_call"}
_FORMATS = {"alpaca": "alpaca", "sharegpt": "sharegpt", "openai": "sharegpt"}
_UNSUPPORTED = {
    "plait doesn't train on video or sound": "columns.videos columns.audios",
    "plait reads local files and the Hugging Face hub. Download it, and give it as file_name": "script_url "
    "cloud_file_name ms_hub_url om_hub_url",
}


class _Template(NamedTuple):
    """The texts around each speaker's `{}`, for a template that belongs to no model."""

    user: str = "{}"
    assistant: str = "{}<EOS>"
    system: str = "{}"
    default_system: str = ""

    def as_jinja(self) -> str:
        def written(form: str) -> str:
            return json.dumps(form).replace("{}", '" + message.content + "').replace("<EOS>", '" + eos_token + "')

        turns = "".join(
            f'{{% if message.role == "{role}" %}}{{{{ {written(getattr(self, role))} }}}}{{% endif %}}'
            for role in ("system", "user", "assistant")
        )
        start = f'{{% if messages[0].role != "system" %}}{{{{ {json.dumps(self.default_system)} }}}}{{% endif %}}'
        return f"{start if self.default_system else ''}{{% for message in messages %}}{turns}{{% endfor %}}"


_PLAIN_TEMPLATES = {
    "default": _Template("Human: {}<EOS>\nAssistant:", "{}<EOS>\n", "System: {}<EOS>\n"),
    "alpaca": _Template(
        "### Instruction:\n{}\n\n### Response:\n",
        "{}<EOS>\n\n",
        default_system="Below is an instruction that describes a task. Write a response that appropriately completes "
        "the request.\n\n",
    ),
    "vicuna": _Template(
        "USER: {} ASSISTANT:",
        default_system="A chat between a curious user and an artificial intelligence assistant. The assistant gives "
        "helpful, detailed, and polite answers to the user's questions.",
    ),
    "empty": _Template(assistant="{}"),
    "fewshot": _Template(assistant="{}\n\n"),
}


def carry_template(draft: RecipeDraft, config: ForeignConfig) -> None:
    """Most of LlamaFactory's templates repeat a model's own."""
    name, thinking = config.read_name("template"), config.read(bool, "enable_thinking")
    if name.value in _PLAIN_TEMPLATES:
        draft.set("tokenizer.chat_template", _PLAIN_TEMPLATES[name.value].as_jinja(), name)
    elif name.value == "chatml":
        draft.set("tokenizer.chat_template", "chatml", name)
        draft.set("tokenizer.eos_token", "<|im_end|>", name)
    elif name.value:
        name.mapped_to.append("the model's own chat template")
        draft.notes.append(
            f"The model's own chat template stands in for {quote(name.value)}; `plait preview` shows it. If the model "
            "has none or another, set tokenizer.chat_template to a model that has it."
        )
    if thinking.value is False or (name.value or "").endswith("_nothink"):
        draft.set("tokenizer.template_kwargs", {"enable_thinking": False}, thinking)
    config.drop({"plait keeps the reasoning of each reply that it trains on": "enable_thinking preserve_thinking"})
    draft.refuse_changes(config, {"the chat template decides how tools are written": "tool_format"})


def carry_datasets(draft: RecipeDraft, config: ForeignConfig, stage: str) -> None:
    train, held_out = config.read(Names, "dataset"), config.read(Names, "eval_dataset")
    draft.carry_held_out(config.read(NonNegativeFloat, "val_size"))
    if not train.value:
        draft.carry("data.train", config.read(str, "tokenized_path"))
    info = _open_info(draft, config, [*(train.value or ()), *(held_out.value or ())])
    if info is None:
        _leave_data_open(draft, config, train)
        return
    for key, names in (("data.train", train), ("data.eval", held_out)):
        sources = [_source(draft, config, info.child(name), stage) for name in names.value or ()]
        draft.carry_sources(key, _mixed(draft, config, sources) if key == "data.train" else sources, names)
    config.drop({"it doesn't apply to this data": "default_system media_dir interleave_probs"})


def _open_info(draft: RecipeDraft, config: ForeignConfig, names: list[str]) -> ForeignConfig | None:
    """Returns the entries of these data sets, if all can be found."""
    folder = config.with_defaults({"dataset_dir": "data"}).read(str, "dataset_dir")
    if folder.value == "ONLINE":
        path, entries = config.path, {name: {"hf_hub_url": name} for name in names}
    elif names and (found := _find_info(config, folder.value)):
        path, entries = found, read_tree(found)
    else:
        draft.notes += [f"{quote(folder.value)}/{_INFO}, which describes the data sets, was not found."] * bool(names)
        return None
    if missing := [name for name in names if not (entries.get(name) and isinstance(entries[name], dict))]:
        draft.notes.append(f"{quote(path)} has no entry for {quote(', '.join(missing))}.")
        return None
    folder.mapped_to.append("data.train")
    info = ForeignConfig.of(path, {name: entries[name] for name in names})
    draft.configs += [info] * (path != config.path)
    return info


def _find_info(config: ForeignConfig, folder: str) -> Path | None:
    if not folder.startswith(_REMOTE):
        return config.find(f"{folder}/{_INFO}")
    from huggingface_hub import hf_hub_download

    with suppress(Exception):  # whatever keeps it away, a note says that it is missing
        return Path(hf_hub_download(folder.removeprefix(_REMOTE), _INFO, repo_type="dataset"))
    return None


def _leave_data_open(draft: RecipeDraft, config: ForeignConfig, train: ConfigEntry) -> None:
    if system := config.read(str, "default_system").value:
        draft.set("data.transform", draft.code.transform(add_system, system=system), config.read(str, "default_system"))
    config.drop(
        {
            f"without its entry in {_INFO}, data.train is left for you to set": "dataset eval_dataset dataset_dir "
            "media_dir max_samples mix_strategy interleave_probs"
        }
    )
    if train.value:
        most = config.read(PositiveInt, "max_samples").value
        draft.notes.append(
            f"Convert again where LlamaFactory ran, or set data.train to the files of {quote(', '.join(train.value))}. "
            "plait reads Alpaca's and ShareGPT's rows as they are."
            + (f' For max_samples, give each as {{path: FILE, split: "[:{most}]"}}.' if most else "")
        )


def _source(draft: RecipeDraft, config: ForeignConfig, entry: ForeignConfig, stage: str) -> dict[str, Any]:
    hub, file = entry.read(str, "hf_hub_url"), entry.read(str, "file_name")
    split = entry.with_defaults({"split": "train"}).read(str, "split")
    source: dict[str, Any] = {"path": hub, "config": entry.read(str, "subset"), "split": split}
    if hub.value:
        folder = entry.read(str, "folder")
        folder.value = folder.value and [f"{folder.value}/**"]
        source["data_files"] = folder
        entry.drop({"the Hugging Face hub has it": "ms_hub_url om_hub_url file_name"})
    elif file.value:
        file.value = str(entry.path.absolute().parent / file.value)
        split.value = "all" + "".join(split.value.partition("[")[1:])  # whatever the files' names say
        source["path"] = file
    elif not any(entry.has(key) for key in ("script_url", "cloud_file_name", "ms_hub_url", "om_hub_url")):
        draft.refusals.append(f"{quote(entry.prefix[0])} in {quote(entry.path)} has no file_name or hf_hub_url")
    limits = [entry.read(PositiveInt, "num_samples"), config.read(PositiveInt, "max_samples")]
    if most := min((limit.value for limit in limits if limit.value), default=None):
        if "[" in split.value:
            draft.refuse(split, "plait takes one slice of a split, and the number of samples is another")
        split.value += f"[:{most}]"
        for limit in limits:
            limit.mapped_to.append("data.train")
    if limits[0].value:
        draft.notes.append("num_samples takes a data set's first rows, each once. LlamaFactory draws them at random.")
    source |= _format(draft, config, entry, stage)
    draft.refuse_changes(entry, _UNSUPPORTED)
    entry.drop({"this stage or formatting doesn't read it": "columns tags folder"})
    return source


def _format(draft: RecipeDraft, config: ForeignConfig, entry: ForeignConfig, stage: str) -> dict[str, Any]:
    """An entry's `columns` replace all default columns, and its `tags` all default tags."""
    formatting, ranking = entry.read_choice(_FORMATS, "formatting"), entry.read(bool, "ranking")
    kind = formatting.value or "alpaca"
    given = {role: entry.read(str, f"columns.{role}") for role in _ROLES[kind].split()}
    columns = {role: own.value for role, own in given.items() if own.value}
    if not entry.has("columns"):
        columns = _ALPACA if kind == "alpaca" else {"messages": "conversations"}
    needed = {"pt": "prompt", "dpo": "chosen rejected", "rm": "chosen rejected", "kto": "kto_tag"}.get(
        stage, ""
    ).split()
    needed += [] if stage == "pt" else ["messages"] if kind == "sharegpt" else ["prompt"]
    needed += ["response"] * (kind == "alpaca" and stage in ("sft", "kto"))
    if lacking := [role for role in needed if role not in columns]:
        draft.refusals.append(f"{quote(entry.prefix[0])} has no column for {', '.join(lacking)}, which {stage} needs")
    if bool(ranking.value) != (stage in ("dpo", "rm")):
        draft.refusals.append(f"{quote(entry.prefix[0])}: dpo and rm need ranking, and no other stage takes it")
    result: dict[str, Any]
    if stage == "pt":
        used, result = [given.get("prompt", ConfigEntry())], {"columns": {"text": columns.get("prompt")}}
    else:
        idle = {"chosen", "rejected", "kto_tag"} - set(needed)
        tags = {tag: entry.read(str, f"tags.{tag}_tag") for tag in _TAGS} if kind == "sharegpt" else {}
        own_tags = {tag: own.value for tag, own in tags.items() if own.value}
        system, media = config.read(str, "default_system"), config.read(str, "media_dir")
        media_dir = Path(media.value or entry.path.parent).absolute()
        arguments = {
            "columns": {role: name for role, name in columns.items() if role not in idle},
            "tags": {"role": "from", "content": "value"} | own_tags if own_tags else tags and _TAGS,
            "system": system.value,
            "media_dir": "images" in columns and entry.has("file_name") and str(media_dir),
            "drop_thoughts": config.read(bool, "enable_thinking").value is False,
        }
        used = [*(own for role, own in given.items() if role not in idle), *tags.values(), system, media]
        arguments = {key: value for key, value in arguments.items() if value}
        result = {"transform": draft.code.transform(llamafactory_row, **arguments)}
    for each in (formatting, ranking, *used):
        each.mapped_to += ["data.train"] * (each.value is not None)
    return result


def _mixed(draft: RecipeDraft, config: ForeignConfig, sources: list[dict[str, Any]]) -> list[dict[str, Any]]:
    strategy, shares = config.read_name("mix_strategy"), config.read(Names, "interleave_probs")
    if strategy.value in (None, "concat") or not sources[1:]:
        strategy.drop("an epoch has each row once")
        return sources
    try:
        weights = [float(share) for share in shares.value or ["1"] * len(sources)]
        mixed = [source | {"weight": weight} for source, weight in zip(sources, weights, strict=True)]
    except ValueError:
        raise config.refusal(shares, "input should have a number for each data set") from None
    for entry in (strategy, shares):
        entry.mapped_to.append("data.train")
    draft.notes.append("An epoch has as many rows as all data sets. LlamaFactory's ends when one or all have run out.")
    return mixed

"""Carries over Axolotl's tokenizer settings: its chat templates, and its special and added tokens."""

import re

from plait.config.values import CHATML
from plait.tools.convert.axolotl.datasets import Texts, entries_of
from plait.tools.convert.core import ConfigEntry, ForeignConfig, RecipeDraft
from plait.tools.convert.parsing import quote


def _template(start: str, turn: str, reply: str) -> str:
    return (
        f"{start}{{% for message in messages %}}{{{{ {turn} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {reply} }}}}{{% endif %}}"
    )


_BOS = "{{ bos_token or '' }}"
_PHI = r"'<|' ~ message.role ~ '|>\n' ~ message.content ~ '<|end|>\n'", r"'<|assistant|>\n'"
_OWN_TEMPLATES = {
    "chatml": CHATML,
    "llama3": _template(
        _BOS,
        r"'<|start_header_id|>' ~ message.role ~ '<|end_header_id|>\n\n' ~ message.content | trim ~ '<|eot_id|>'",
        r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
    ),
    "gemma": _template(
        _BOS,
        r"'<start_of_turn>' ~ message.role | replace('assistant', 'model') ~ '\n' ~ message.content | trim "
        r"~ '<end_of_turn>\n'",
        r"'<start_of_turn>model\n'",
    ),
    "phi_3": _template(_BOS, *_PHI),
    "phi_35": _template("", *_PHI),
    "alpaca": _template(
        _BOS,
        r"('' if loop.first else '\n\n') ~ {'user': '### Instruction:\n', 'assistant': '### Response:\n'}"
        r".get(message.role, '') ~ message.content ~ (eos_token if message.role == 'assistant' else '')",
        r"'\n\n### Response:\n'",
    ),
}
"""The templates that no model ships in just this form."""

_MODELS_TEMPLATES = {
    "qwen_25": (r"qwen2\.5-\d", "Qwen/Qwen2.5-7B-Instruct"),
    "qwen2_vl": (r"qwen2(\.5)?-vl.*instruct", "Qwen/Qwen2-VL-7B-Instruct"),
    "qwen3": (r"qwen3-", "Qwen/Qwen3-8B"),
    "qwen3_5": (r"qwen3\.5", "Qwen/Qwen3.5-9B"),
    "gemma3": (r"gemma-3-.*-it", "google/gemma-3-4b-it"),
    "gemma3n": (r"gemma-3n-.*-it", "google/gemma-3n-E2B-it"),
    "gemma4": (r"gemma-4-.*-it", "google/gemma-4-E2B-it"),
    "gemma4_unified": (r"gemma-4-.*-it", "google/gemma-4-12B-it"),
    "llama3_2_vision": (r"llama-3\.2.*vision-instruct", "meta-llama/Llama-3.2-11B-Vision-Instruct"),
    "llama4": (r"llama-4.*instruct", "meta-llama/Llama-4-Scout-17B-16E-Instruct"),
    "mistral_v1": (r"mistral-7b-instruct-v0\.1", "mistralai/Mistral-7B-Instruct-v0.1"),
    "mistral_v2v3": (r"mistral-7b-instruct-v0\.[23]", "mistralai/Mistral-7B-Instruct-v0.3"),
    "mistral_v3_tekken": (r"nemo-instruct", "mistralai/Mistral-Nemo-Instruct-2407"),
    "mistral_v7_tekken": (r"small-24b-instruct", "mistralai/Mistral-Small-24B-Instruct-2501"),
    "pixtral": (r"pixtral", "mistral-community/pixtral-12b"),
    "llava": (r"llava-1\.5", "llava-hf/llava-1.5-7b-hf"),
    "deepseek_v2": (r"deepseek-v2(\.5|.*chat)", "deepseek-ai/DeepSeek-V2.5"),
    "deepseek_v3": (r"deepseek-v3$", "deepseek-ai/DeepSeek-V3"),
    "jamba": (r"jamba-1\.5", "ai21labs/AI21-Jamba-1.5-Large"),
    "falcon_h1": (r"falcon-h1.*instruct", "tiiuae/Falcon-H1-0.5B-Instruct"),
    "nemotron_h": (r"nemotron-3(?!.*base)", "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
    "exaone": (r"exaone-3", "LGAI-EXAONE/EXAONE-3.5-7.8B-Instruct"),
    "exaone4": (r"exaone-4", "LGAI-EXAONE/EXAONE-4.0-32B"),
    "cohere": (r"command-r-v01", "CohereLabs/c4ai-command-r-v01"),
    "command_a": (r"command-a", "CohereLabs/c4ai-command-a-03-2025"),
    "aya": (r"aya-expanse", "CohereLabs/aya-expanse-8b"),
}
"""For each of the others, the names of the models that bring it along, and the model to take it from otherwise."""

_WITHOUT_JINJA = "magistral|devstral-small-25|voxtral"
_TEKKEN = (
    _BOS + "{% for message in messages %}"
    "{% set marks = {'system': ['[SYSTEM_PROMPT]', '[/SYSTEM_PROMPT]'], 'user': ['[INST]', '[/INST]'], "
    "'assistant': ['', eos_token]}[message.role] %}{{ marks[0] }}"
    "{% if message.reasoning_content %}[THINK]{{ message.reasoning_content }}[/THINK]{% endif %}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ '[IMG]' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{{ marks[1] }}{% endfor %}"
)
"""The form of Mistral's tokenizers from version 7 on, for the models that leave it to mistral-common."""

_DEFAULT = "tokenizer_default"


def carry_tokenizer(draft: RecipeDraft, config: ForeignConfig) -> None:
    name = config.read(str, "tokenizer_config")
    draft.set("tokenizer.name", None if name.value == draft.settings.get("model.name") else name.value, name)
    name.drop("it is the model's")
    _carry_tokens(draft, config)
    _carry_template(draft, config)
    draft.carry("tokenizer.template_kwargs", config.read_free("chat_template_kwargs"))
    if (mistral := config.read(bool, "tokenizer_use_mistral_common")).value:
        draft.notes.append("A Jinja template stands in for mistral-common. `plait preview` shows what it writes.")
        if re.search(_WITHOUT_JINJA, draft.settings.get("model.name", ""), re.IGNORECASE):
            draft.set("tokenizer.chat_template", _TEKKEN, mistral)
    mistral.drop("plait uses the model's Jinja template")


def _carry_tokens(draft: RecipeDraft, config: ForeignConfig) -> None:
    is_old = isinstance(config.written("tokens"), dict)  # early versions had the special ones there
    special = config.section("tokens" if is_old else "special_tokens")
    draft.carry("tokenizer.eos_token", special.read(str, "eos_token"))
    lists = ConfigEntry() if is_old else config.read(Texts, "tokens"), special.read(Texts, "additional_special_tokens")
    draft.set("tokenizer.add_tokens", [token for each in lists for token in each.value or ()] or None, *lists)
    if (bos := special.read(str, "bos_token")).value:
        bos.drop("plait keeps the tokenizer's own")
        draft.notes.append(f"plait keeps the tokenizer's BOS. If that isn't {quote(bos.value)}, rows begin otherwise.")


def _carry_template(draft: RecipeDraft, config: ForeignConfig) -> None:
    """A data set may name a template of its own, but a run has only one."""
    entries = [entry for key in ("datasets", "test_datasets") for entry in entries_of(config, key)]
    common, *own = (_read_template(draft, section) for section in (config, *entries))
    chats = [each for each, entry in zip(own, entries, strict=True) if "chat_template" in str(entry.written("type"))]
    chosen = [each if each[1] else common for each in chats] or [common]
    if len({template for template, _ in chosen}) > 1:
        draft.refusals.append("The data sets have different chat templates, but a run of plait has one")
    draft.set("tokenizer.chat_template", chosen[0][0], *(entry for _, sources in chosen for entry in sources))
    for template, sources in (common, *own):
        for entry in sources:
            entry.drop("no data set uses it" if template else "the model's tokenizer has that template")


def _read_template(draft: RecipeDraft, section: ForeignConfig) -> tuple[str | None, list[ConfigEntry]]:
    """Returns `None` for the tokenizer's own, with the keys that say so."""
    name, jinja = section.read_name("chat_template"), section.read(str, "chat_template_jinja")
    given = [entry for entry in (name, jinja) if entry.value]
    if jinja.value and name.value in (None, "jinja"):
        file = None if "{" in jinja.value else section.find(jinja.value)
        return str(file or jinja.value), given
    jinja.drop("Axolotl takes it only with chat_template: jinja")
    given = given[:1]
    if name.value in _OWN_TEMPLATES:
        return _OWN_TEMPLATES[name.value], given
    if name.value in _MODELS_TEMPLATES:
        family, model = _MODELS_TEMPLATES[name.value]
        tokenizer = draft.settings.get("tokenizer.name") or draft.settings.get("model.name", "")
        if not re.search(family, tokenizer, re.IGNORECASE):
            return model, given
        draft.notes.append(f"The model should bring the template {name.value}. If not, take it from {model}.")
    elif name.value and name.value.startswith(f"{_DEFAULT}_fallback_"):
        draft.notes.append("If the model's tokenizer has no chat template, set tokenizer.chat_template.")
    elif name.value == "jinja":
        draft.refuse(name, "it needs chat_template_jinja")
    elif name.value not in (None, _DEFAULT):
        draft.refuse(name, "plait doesn't have this template. Give its text or file as chat_template_jinja")
    return None, given

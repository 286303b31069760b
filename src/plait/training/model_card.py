"""An export's README.md: what the model is, and the recipe that made it."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import yaml

from plait.errors import writing
from plait.training.metrics import numbers_of, read_metrics
from plait.training.recipe import idle_sections

_MARK = "<!-- plait writes this card again with each export. Remove this line to keep your edits. -->"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_RESULTS = ("loss", "accuracy", "reward")


def write_card(folder: Path, recipe: Mapping[str, Any], step: int, steps: int, metrics: Path) -> None:
    """`folder` holds an export. `recipe` is plain data, since a checkpoint of any version may have brought it."""
    file = folder / "README.md"
    with writing("The model card", folder):
        if not file.exists() or _MARK.encode() in file.read_bytes():
            line = next((line for line in read_metrics(metrics) if line["step"] == step), {})
            file.write_text(_card(folder, recipe, f"{step:,} of {steps:,} steps", numbers_of(line)), encoding="utf-8")


def _card(folder: Path, recipe: Mapping[str, Any], length: str, numbers: Mapping[str, float]) -> str:
    """Users' text appears only as YAML, in the front matter or in a fence."""
    is_adapter = (folder / "adapter_config.json").exists()
    config = (folder / ("adapter_config.json" if is_adapter else "config.json")).read_text(encoding="utf-8")
    is_classifier = re.search(r'ForSequenceClassification"|"SEQ_CLS"', config) is not None
    front: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if is_classifier else "text-generation",
        "tags": ["plait", *["lora"] * is_adapter],
    }
    name, is_pretrained = recipe["model"]["name"], recipe["model"].get("pretrained", True)
    if is_pretrained and _HUB_NAME.fullmatch(name) and not Path(name).exists():  # the hub refuses a folder's name
        front["base_model"] = name
    package, prefix = ("peft", "AutoPeftModel") if is_adapter else ("transformers", "AutoModel")
    loader = f"{prefix}For{'SequenceClassification' if is_classifier else 'CausalLM'}"
    left_out = ("output", *idle_sections(recipe["train"].get("objective", "sft")))
    shown = {section: _without_folders(own) for section, own in recipe.items() if own and section not in left_out}
    results = {name: float(f"{value:.5g}") for name, value in numbers.items() if name.removeprefix("eval_") in _RESULTS}
    parts = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
        _MARK,
        f"# {'A LoRA adapter' if is_adapter else 'A model'} trained with plait",
        f"These are the weights after {length} of the recipe below.",
        f'```python\nfrom {package} import {loader}\n\nmodel = {loader}.from_pretrained("path/to/this/folder")\n```',
        *(["## Metrics of that step", _fenced(results)] if results else []),
        "## Recipe",
        "Paths are cut down to their last part. With yours in their place, `plait train recipe.yaml` runs it again.",
        _fenced(shown),
    ]
    return "\n\n".join(parts) + "\n"


def _without_folders(value: Any) -> Any:
    """Folders name people and projects, and an address may hold a password. A token such as `/think` is no path."""
    if isinstance(value, Mapping):
        return {key: _without_folders(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_folders(inner) for inner in value]
    if isinstance(value, str) and re.fullmatch(r"[\w:+-]+://[^\s\[\]]+", value, re.ASCII):
        return PurePosixPath(urlsplit(f"//{value.partition('://')[2]}").path).name
    if isinstance(value, str) and re.match(r"(~|/[^/\n]+)/", value):
        return PurePosixPath(value).name
    return value


def _fenced(settings: Mapping[str, Any]) -> str:
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"

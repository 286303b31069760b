"""The manual's links resolve, its commands use real settings and files, and its Python examples run."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoProcessor

import plait
from plait.training.recipes import read_recipe
from tests.support.pictures import draw_picture
from tests.support.processors import save_toy

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = sorted({*MANUAL, *ROOT.glob("*.md")})


def name_of(file):
    return str(file.relative_to(ROOT))


def without_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)", without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Return the target file and the anchor of each relative link."""
    prose = re.sub(r"`[^`\n]*`", "", without_code_blocks(page))
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def python_examples(page, model):
    """Return a page's Python code blocks, with a local model in place of the hub's."""
    text = (ROOT / page).read_text().replace("distilbert/distilgpt2", str(model))
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_and_anchors_resolve(page):
    for target, anchor in links_of(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors_of(target), f"{target}#{anchor}"


def test_every_page_of_the_manual_is_linked_from_another():
    linked = {target for page in PAGES for target, _ in links_of(page) if target != page}
    assert [name_of(page) for page in MANUAL[1:] if page.resolve() not in linked] == []


@pytest.mark.parametrize("page", MANUAL, ids=name_of)
def test_repository_paths_exist(page):
    for path in re.findall(r"`(?:pytest )?((?:src|tests|benchmarks|examples)/[\w./-]*)`", page.read_text()):
        assert (ROOT / path).exists(), path


@pytest.mark.parametrize("file", [*MANUAL, *sorted(ROOT.glob("examples/*.py"))], ids=name_of)
def test_commands_have_settings_and_files_that_exist(file, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = file.read_text().replace("\\\n", "")
    for line in re.findall(r"^plait \w+ (?!.*key=value).*", text, re.MULTILINE):
        words = line.partition("#")[0].split()
        read_recipe({"model.name": "some/model"}, [word for word in words if re.match(r"[\w.]+=", word)])
        for path in re.findall(r"examples/[\w.]+|[\w/]+\.jsonl", line):
            assert Path(path).exists(), line


def test_the_engine_script_trains_and_exports(gpt2_folder, tmp_path, capsys):
    script = python_examples("docs/engine.md", gpt2_folder)[0].replace('"tuned"', repr(str(tmp_path / "tuned")))
    exec(script, {"__name__": "__main__"})
    losses = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert len(losses) == 3
    assert all(map(math.isfinite, losses))
    assert (tmp_path / "tuned/model.safetensors").exists()


def test_the_engine_snippets_run(gpt2_folder):
    _, _, custom_loss, second_model = python_examples("docs/engine.md", gpt2_folder)
    engine = plait.Engine(gpt2_folder, optimizer=lambda named: torch.optim.SGD(named, lr=0.01), dropout=False)
    batch = {"input_ids": torch.arange(3, 19).view(2, 8)}
    names = {"plait": plait, "name": gpt2_folder, "engine": engine, "batch": batch, "weights": torch.ones(2, 8)}
    before = engine.evaluate(batch)

    exec(second_model, names)
    assert -batch["reference"].sum().item() / before.count == pytest.approx(before.loss)
    exec(custom_loss, names)
    assert engine.evaluate(batch).loss < before.loss


def test_the_engine_snippet_for_images_runs(tmp_path):
    name, tuned = save_toy("llava", tmp_path / "llava"), tmp_path / "tuned"
    names = {"plait": plait, "torch": torch, "AutoProcessor": AutoProcessor, "name": name}
    names |= {"texts": ["<image> the cat", "the cat sat"], "images": [draw_picture()]}
    exec(python_examples("docs/engine.md", name)[1].replace('"tuned"', repr(str(tuned))), names)
    assert AutoProcessor.from_pretrained(tuned).image_token == "<image>"

"""The manual's links resolve, its commands use real settings and files, and its Python examples run."""

import ast
import json
import math
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoProcessor

import plait
from plait.config.loading import load_yaml
from plait.training.monitor.step_metrics import SKIPPED, not_finite_error
from plait.training.recipes import read_recipe
from tests.support.pictures import draw_picture
from tests.support.processors import save_toy

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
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


def settings_in(page):
    """Return the `key=value` arguments of each piece of inline code that starts with one."""
    return map(shlex.split, re.findall(r"`('?[a-z]+\.[\w.]+=[^`]*)`", without_code_blocks(page)))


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
    text, settings = file.read_text().replace("\\\n", ""), []
    for line in re.findall(r"^ *(?:torchrun .* -m )?plait \w+ (?!.*key=value).*", text, re.MULTILINE):
        words = line.partition("#")[0].split()
        if own := [word for word in words if re.match(r"[\w.]+=", word)]:
            # A command on a run's folder adds to the settings of the one before it.
            settings = [*settings, *own] if re.search(r"plait \w+ runs/", line) else own
            read_recipe({"model.name": "some/model"}, settings)
        for path in re.findall(r"examples/[\w./]+|[\w/]+\.jsonl", line):
            assert Path(path).exists(), line


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("examples/*.yaml")), ids=name_of)
def test_example_recipes_are_valid_and_listed(recipe):
    read_recipe(recipe)
    assert (recipe.resolve(), "") in links_of(ROOT / "examples/README.md")


@pytest.mark.parametrize("guide", GUIDES, ids=name_of)
def test_a_guide_quotes_its_recipe_and_offers_valid_changes(guide):
    text = guide.read_text()
    ((name, quoted),) = re.findall(r"\[`(examples/\w+\.yaml)`\]\S+:\n\n```yaml\n(.*?)```", text, re.DOTALL)
    assert quoted == re.sub(r"\A(#.*\n)+", "", (ROOT / name).read_text())
    for section in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        read_recipe({"model.name": "some/model"} | load_yaml(section))
    for settings in settings_in(guide):
        read_recipe(ROOT / name, settings)


def test_troubleshooting_has_valid_settings_and_quotes_real_messages():
    page = ROOT / "docs/troubleshooting.md"
    for settings in settings_in(page):
        read_recipe(ROOT / "examples/chat.yaml", settings)

    trees = (ast.parse(file.read_text()) for file in ROOT.glob("src/plait/**/*.py"))
    source = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    messages = re.findall(r"^\| `([^`]* [^`]*)`|`([^`\n]*…[^`\n]*)`", without_code_blocks(page), re.MULTILINE)
    parts = [part.strip() for message in messages for part in "".join(message).split("…")]
    assert len(parts) > 10
    assert [part for part in parts if part not in source] == []


def test_troubleshooting_quotes_the_error_of_a_nan():
    recipe = read_recipe({"model.name": "some/model", "output.dir": "/shared/runs/first"})
    rows = [f"rows.jsonl, line {line}" for line in (7, 112, 530, 871)]
    error = not_finite_error(replace(SKIPPED, loss=math.nan), 21, rows, recipe)
    assert f"```\n{error}\n```" in (ROOT / "docs/troubleshooting.md").read_text()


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

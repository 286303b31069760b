"""The manual's links lead somewhere, and its commands have settings and files that exist."""

import re
from pathlib import Path

import pytest

from plait.training.recipes import read_recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]


def name_of(file):
    return str(file.relative_to(ROOT))


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


@pytest.mark.parametrize("file", [*PAGES, *sorted(ROOT.glob("examples/*.py"))], ids=name_of)
def test_commands_have_settings_and_files_that_exist(file, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = file.read_text().replace("\\\n", "")
    for line in re.findall(r"^plait \w+ (?!.*key=value).*", text, re.MULTILINE):
        words = line.partition("#")[0].split()
        read_recipe({"model.name": "some/model"}, [word for word in words if re.match(r"[\w.]+=", word)])
        for path in re.findall(r"examples/[\w.]+|[\w/]+\.jsonl", line):
            assert Path(path).exists(), line

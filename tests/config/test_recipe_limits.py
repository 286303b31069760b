"""Settings past the limits are refused at once, however they are given."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import plait
from plait.limits import DEPTH, SETTINGS_BYTES, SETTINGS_VALUES
from plait.training.recipes import check_storable, read_recipe

MANY, DEEP, LARGE = "more than 100,000 keys and values", "more than 100 levels", "larger than 1 MiB"


def doubling(first, step):
    return (
        f"{{a0: &a0 {first}, "
        + ", ".join(f"a{n + 1}: &a{n + 1} {step.replace('@', f'*a{n}')}" for n in range(40))
        + "}"
    )


TEXTS = {
    "aliases": (doubling("[1]", "[@, @]"), MANY),
    "aliases in mappings": (doubling("{b: 1}", "{b: @, c: @}"), MANY),
    "aliases in keys": (doubling("[1]", "{? [@, @] : 1}"), MANY),
    "merges": (doubling("{b: 1}", "{<<: [@, @]}"), MANY),
    "aliases after what libyaml refuses": ('["\\ud800", ' + doubling("[1]", "[@, @]") + "]", MANY),
    "aliases of a long text": (doubling("x" * 10**5, "[@, @]"), LARGE),
    "a loop": ("&a [*a]", DEEP),
    "a chain of aliases": ("[&a0 1" + "".join(f", &a{n + 1} [*a{n}]" for n in range(DEPTH + 1)) + "]", DEEP),
    "brackets": ("[" * 400_000, DEEP),
    "a dotted key": ("{" + "a." * 400 + "a: 1}", DEEP),
    "values": ("[" + "1," * 400_000 + "]", MANY),
    "size": ("x" * SETTINGS_BYTES, LARGE),
}


def refusals(folder):
    """Runs in a process of its own, which has 256 MiB to spare."""
    import resource
    import time

    import psutil

    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28,) * 2)
    cases, shared, loop = {}, [1], {}
    for number, (name, (text, cause)) in enumerate(TEXTS.items()):
        (file := Path(folder, f"{number}.yaml")).write_text(f"objective: {{a: {text}}}")
        cases |= {f"{name} in a file": (file, [], cause), f"{name} in a word": (None, [f"objective.a={text}"], cause)}
    with (huge := Path(folder, "huge.yaml")).open("w") as sparse:
        sparse.truncate(2**32)
    for _ in range(40):
        shared = [shared, shared]
    loop["a"] = loop
    values = [(shared, MANY), (loop, DEEP), ([0] * 10**6, MANY), (["x" * 10**5] * 10**4, LARGE)]
    cases |= {f"dict {place}": ({"objective.a": value}, [], cause) for place, (value, cause) in enumerate(values)}
    cases |= {"4 GiB": (huge, [], LARGE), "a long key": (None, ["a." * 10**5 + "a=1"], DEEP)}
    found = {}
    for name, (base, words, cause) in cases.items():
        start = time.process_time()
        with pytest.raises(plait.Refusal, match=cause):
            read_recipe(base, ["model.name=a/b", *words])
        found[name] = time.process_time() - start
    print(json.dumps(found))


def test_each_is_refused_within_a_second_under_a_cap_on_memory(tmp_path):
    code = f"import runpy; runpy.run_path({__file__!r})['refusals']({str(tmp_path)!r})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    seconds = json.loads(done.stdout)
    assert len(seconds) == 2 * len(TEXTS) + 6
    assert max(seconds.values()) < 1, seconds


def test_what_users_bring_is_read(tmp_path):
    tokens = [f"<{number}>" for number in range(SETTINGS_VALUES // 2)]
    assert read_recipe({"model.name": "a/b", "tokenizer.add_tokens": tokens}).tokenizer.add_tokens == tokens
    text = "model: {name: a/b}\ndata:\n  train: &rows {path: a/c, split: train}\n  eval: {<<: *rows, split: test}\n"
    for encoding in ("utf-8", "utf-16"):
        (tmp_path / "recipe.yaml").write_text(text, encoding=encoding)
        (source,) = read_recipe(tmp_path / "recipe.yaml").data.eval
        assert (source.path, source.split) == ("a/c", "test")


def test_a_recipe_that_its_run_could_not_read_again_is_refused():
    recipe = read_recipe({"model.name": "a/b", "tokenizer.add_tokens": ["é" * (SETTINGS_BYTES // 2)]})
    with pytest.raises(plait.Refusal, match=f"can't be stored with its run: it is {LARGE}"):
        check_storable(recipe)

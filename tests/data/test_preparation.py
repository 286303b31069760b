"""Tokenizing is shared between cores and machines, is done once, and gives what one process gives. All is counted."""

import json
import os
import random
import signal
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

import plait
from plait.cli.app import app
from plait.data import job_stores, prepare, workers
from plait.data.group_tokenizer import GroupTokenizer
from plait.data.readers import source
from plait.data.transform import Transform
from plait.distributed import job
from plait.distributed.sync import all_gather_call
from plait.training.inputs import Inputs
from plait.training.recipes import read_recipe
from tests.support import pool
from tests.support.data import dataset_rows, use_two_workers
from tests.support.objectives import write_rows

ROWS, GROUP = 200, 10
START = """
import os, random, numpy, torch
def edit(row):
    with open(os.environ["CALLS"], "a") as calls:
        print(os.getpid(), row["n"], file=calls)
    value = number(row["n"])
    return None if value is None else {"prompt": f"the cat {row['n']}", "completion": f" sat {value}"}
"""
PURE = "def number(n): return None if n % 7 == 3 else n"
RANDOM = "def number(n): return random.randrange(99), int(numpy.random.randint(99)), int(torch.randint(99, ()))"
DEDUPLICATES = "seen = set()\ndef number(n): return None if n % 150 in seen else seen.add(n % 150) or n"
LATE_STATE = "late = []\ndef number(n): return late.append(n) if n == 95 else len(late)"


class Corpus:
    """Numbered rows, and a transform that notes which process has called it on each."""

    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.file = folder / "rows.jsonl"
        write_rows(self.file, [{"n": n} for n in range(ROWS)])
        self.edit(PURE)

    def edit(self, code):
        (self.folder / "edit.py").write_text(START + code)

    def words(self):
        return [f"model.name={self.model}", f"data.train={self.file}", f"data.transform={self.folder}/edit.py:edit"]

    def read(self, cache, *words, before_group=lambda lines: None):
        """Returns the data set, the held-out one, and the lines that this process has tokenized."""
        tokenized, call = [], GroupTokenizer.__call__

        def counted(tokenizer, rows):
            before_group(lines := [int(row.place.split()[-1]) for row in rows])
            tokenized.extend(lines)
            return call(tokenizer, rows)

        with (
            patch.dict(os.environ, PLAIT_CACHE=str(self.folder / cache)),
            patch.object(prepare, "_GROUP_ROWS", GROUP),
            patch.object(GroupTokenizer, "__call__", counted),
            patch("plait.training.inputs.make_tiny_model"),  # it takes longer than these rows do
            patch("plait.training.inputs.position_limit", return_value=64),
        ):
            return *Inputs(read_recipe(None, [*self.words(), *words])).rows("examples", True), tokenized

    def alone(self):
        fingerprint = self.read("alone")[0].fingerprint()
        self.calls()
        return fingerprint

    def on_machines(self, caches, local_ranks=None, before_group=lambda lines: None, files=None):
        """Returns each rank's fingerprint, and the lines that it has tokenized."""

        def on_rank():
            rank = dist.get_rank()
            os.environ["LOCAL_RANK"] = str(local_ranks[rank] if local_ranks else 0)
            with (
                patch.object(workers, "worker_count", lambda: 1),
                patch.object(job_stores, "_BYTES_AT_ONCE", 4000),
                patch.object(source, "_LARGEST_HASHED", 0),
            ):
                words = [f"data.train={files[rank]}"] if files else []
                rows, _, tokenized = self.read(caches[rank], *words, before_group=before_group)
            return all_gather_call("test", lambda: (rows.fingerprint(), tokenized))

        return zip(*pool.launch(on_rank, len(caches)), strict=True)

    def calls(self):
        """Returns the process and the row of each call since the last time."""
        text = (file := self.folder / "calls").read_text()
        file.write_text("")
        return [tuple(map(int, line.split())) for line in text.splitlines()]


@pytest.fixture
def corpus(tmp_path, gpt2_folder, monkeypatch):
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    monkeypatch.setattr(sys, "path", list(sys.path))  # or an earlier test's modules would be found
    job.join("cpu")
    return Corpus(tmp_path, gpt2_folder)


def stop_at(line):
    def stop(lines):
        if lines[0] > line:
            raise KeyboardInterrupt

    return stop


def rows_of(calls):
    return sorted(row for _, row in calls)


@pytest.mark.parametrize(("code", "caches"), [(PURE, "aaa"), (RANDOM, "abb")], ids=["shared", "apart"])
def test_machines_share_the_rows_and_each_gets_all_tokens(corpus, code, caches):
    corpus.edit(code)
    wanted = corpus.alone()
    fingerprints, tokenized = corpus.on_machines(caches, local_ranks=[0, 0, 1])
    calls = corpus.calls()
    assert set(fingerprints) == {wanted}
    assert rows_of(calls) == list(range(ROWS)) and len({process for process, _ in calls}) == 2
    assert not set(tokenized[0]) & set(tokenized[1]) and min(map(len, tokenized[:2])) > GROUP and not tokenized[2]
    assert len(list(corpus.folder.glob("[ab]/tokens/*"))) == len(set(caches))

    fingerprints, tokenized = corpus.on_machines(["new", caches[1]])
    assert (fingerprints, tokenized, corpus.calls()) == ((wanted, wanted), ([], []), [])


def test_machines_share_copies_of_a_file_but_not_other_rows(corpus):
    files = [corpus.folder / name / "rows.jsonl" for name in "xyz"]
    for file, rows in zip(files, (ROWS, ROWS, 30), strict=True):
        file.parent.mkdir()
        write_rows(file, [{"n": n} for n in range(rows)])
    fingerprints, tokenized = corpus.on_machines("abc", files=files)
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
    assert len(corpus.calls()) == ROWS + 30 and all(tokenized)


def test_a_machine_with_another_file_for_the_transform_adds_nothing_to_the_tokens(corpus, monkeypatch):
    corpus.edit("def number(n): return open(os.environ['TA' + 'BLE']).read()")
    (table := corpus.folder / "table").write_text("1")
    monkeypatch.setenv("TABLE", str(table))
    wanted = corpus.alone()

    def on_rank():
        os.environ["LOCAL_RANK"] = "0"
        with patch("plait.data.file_watcher.stamp", lambda _: str(dist.get_rank())):  # as on a disk of its own
            os.environ["TABLE"] += "2" * dist.get_rank()
            rows = corpus.read("ab"[dist.get_rank()])[0]
        return all_gather_call("test", rows.fingerprint)

    Path(f"{table}2").write_text("2")
    first, second = pool.launch(on_rank, 2)
    assert first == wanted != second


@pytest.mark.parametrize("code", [DEDUPLICATES, LATE_STATE], ids=["from the start", "late"])
def test_a_transform_with_state_sees_its_rows_in_order_while_machines_tokenize(corpus, code):
    corpus.edit(code)
    rows = dataset_rows(corpus.read("alone")[0])
    assert len(rows) == (150 if code == DEDUPLICATES else ROWS - 1)
    assert code == DEDUPLICATES or rows[0][0][-2] == rows[94][0][-2] != rows[95][0][-2] == rows[-1][0][-2]
    wanted = corpus.alone()
    fingerprints, tokenized = corpus.on_machines("ab")
    assert set(fingerprints) == {wanted} and all(tokenized)
    assert code == LATE_STATE or [row for _, row in corpus.calls()] == list(range(ROWS))


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1], ids=["the one that reads", "one that helps"])
def test_tokenizing_goes_on_after_a_machine_is_killed(corpus, victim):
    def kill(lines):
        if dist.get_rank() == victim and lines[0] > 110:
            os.kill(os.getpid(), signal.SIGKILL)

    wanted = corpus.alone()
    with pytest.raises(plait.PlaitError):
        corpus.on_machines("ab", before_group=kill)
    corpus.calls()
    fingerprints, tokenized = corpus.on_machines("ab")
    done = 110 - 8 * GROUP  # each of two machines may have four groups under way
    assert set(fingerprints) == {wanted}
    assert min(rows_of(corpus.calls())) >= done and min(tokenized[0] + tokenized[1]) > done


@pytest.mark.slow
def test_worker_processes_transform_too(corpus, monkeypatch):
    corpus.edit(RANDOM)
    wanted = corpus.alone()
    use_two_workers(monkeypatch)
    rows, _, tokenized = corpus.read("cache")
    calls = corpus.calls()
    assert (rows.fingerprint(), tokenized, rows_of(calls)) == (wanted, [], list(range(ROWS)))
    by_process = Counter(process for process, _ in calls)
    assert by_process.pop(os.getpid()) == GROUP and not any(map(psutil.pid_exists, by_process))


@pytest.mark.parametrize(
    ("code", "first"), [(PURE, 120), (RANDOM, 120), (DEDUPLICATES, 0), (LATE_STATE, 90)], ids="prdl"
)
def test_a_new_start_transforms_again_only_for_the_transforms_state(corpus, code, first):
    corpus.edit(code)
    wanted = corpus.alone()
    with pytest.raises(KeyboardInterrupt):
        corpus.read("cache", before_group=stop_at(120))
    corpus.calls()
    rows, _, tokenized = corpus.read("cache")
    assert (rows.fingerprint(), min(tokenized), rows_of(corpus.calls())) == (wanted, 121, list(range(first, ROWS)))


def test_state_reaches_a_later_source_though_an_earlier_one_is_in_the_cache(corpus):
    corpus.edit(DEDUPLICATES.replace("% 150", ""))
    for count in (5, 6):
        held_out = write_rows(corpus.folder / "eval.jsonl", [{"n": n} for n in range(ROWS - 9, ROWS + count)])
        _, rows, tokenized = corpus.read("cache", f"data.eval={held_out}")
        assert (len(rows), len(tokenized)) == (count, count + ROWS * (count == 5))


@pytest.mark.parametrize(
    ("keeps_state", "code"),
    [
        (True, "count = 0\ndef number(n):\n    global count\n    count += 1"),
        (True, "def number(n, seen=[]): seen.append(n)"),
        (True, "def make():\n    seen = []\n    return lambda n: seen.append(n)\nnumber = make()"),
        (True, "class Seen:\n    rows = []\ndef number(n): Seen.rows.append(n)"),
        (True, "class Seen:\n    def __call__(self, n): self.last = n\nnumber = Seen()"),
        (True, "def number(n): number.last = n"),
        (True, "import itertools\nids = itertools.count()\ndef number(n): next(ids)"),
        (True, "ids = (n for n in range(9))\ndef number(n): next(ids)"),
        (True, "import functools\n@functools.cache\ndef seen(): return []\ndef number(n): seen().append(n)"),
        (True, "from beside import number"),
        (True, "def number(n):\n    import beside\n    beside.number(n)"),
        (True, "rng = numpy.random.default_rng(0)\ndef number(n): rng.random()"),
        (True, "random.seed(0)\ndef number(n): random.random()"),
        (True, "torch.manual_seed(0)\ndef number(n): torch.rand(1)"),
        (True, "lines = open(__file__)\ndef number(n): lines.readline()"),
        (True, "def number(n): open(os.environ['CALLS']).close()"),
        (True, "open(os.environ['CALLS'], 'w').close()\ndef number(n): pass"),
        (True, "table = bytes(2**23)\ndef number(n): pass"),
        (True, "def number(n): pass\nedit.keeps_state = True"),
        (False, "seen = []\ndef number(n): seen.append(n)\nedit.keeps_state = False"),
        (False, "random.seed(0)\nfrom os import environ\nlog = open(environ['CALLS'], 'a')\ndef number(n): pass"),
        (False, "def number(n): random.seed(n) or random.random()"),
        (False, "from beside import WORDS\nimport logging\nlog = logging.getLogger('a')\ndef number(n): n in WORDS"),
        (
            False,
            "import dataclasses, enum, re, typing\nfrom pathlib import Path\nfrom json import dumps\n"
            "class Kind(enum.Enum):\n    A = 1\n@dataclasses.dataclass\nclass Own:\n    a: typing.Any = None\n"
            "    @property\n    def b(self): return 1\n"
            "WORD, HERE, OWN = re.compile('a'), Path(__file__), Own()\n"
            "def number(n): WORD.sub(str(HERE), dumps([Own(n).b, Kind.A.value, OWN.a]))",
        ),
    ],
)
def test_state_is_found_wherever_a_transform_keeps_it(corpus, keeps_state, code):
    (corpus.folder / "beside.py").write_text("WORDS, seen = {'a', 'b'}, []\ndef number(n): seen.append(n)")
    corpus.edit(code)
    transform = Transform(f"{corpus.folder}/edit.py:edit")
    assert len(list(transform.apply([source.SourceRow("", {"n": n}, 0) for n in range(3)], 0))) == 3
    assert transform.keeps_state() == keeps_state


def test_a_transforms_random_numbers_repeat_and_leave_the_callers_alone(corpus):
    def values(code):
        corpus.edit(code)
        transform, rows = Transform(f"{corpus.folder}/edit.py:edit"), [source.SourceRow("", {"n": 0}, 0)] * 2
        return [fields["completion"] for first in (0, 2) for _, fields in transform.apply(rows, first)]

    def draw():
        return random.random(), np.random.random(), float(torch.rand(()))

    def seed():
        return random.seed(5), np.random.seed(5), torch.manual_seed(5)

    first, _, wanted, _ = values(RANDOM), seed(), draw(), seed()
    assert values(RANDOM) == first and len(set(first)) == 4 and draw() == wanted
    stream = random.Random(3)
    assert values("random.seed(3)\ndef number(n): return random.random()") == [f" sat {stream.random()}" for _ in first]


FAULTS = {
    "too long": json.dumps({"prompt": "the cat " * 99, "completion": " sat"}),
    "half of a character": json.dumps({"text": "\ud800"}),
    "no columns": json.dumps({"a": 1}),
    "transform": json.dumps({"fails": 1}),
    "not JSON": "{]",
}


@pytest.mark.parametrize("first", range(len(FAULTS) - 1), ids=list(FAULTS)[:-1])
def test_the_first_bad_row_is_named_whichever_check_finds_it(corpus, first):
    (corpus.folder / "edit.py").write_text("def edit(row): return 1 / 0 if 'fails' in row else row")
    corpus.file.write_text("\n".join([json.dumps({"text": "the cat"})] * 14 + list(FAULTS.values())[first:]))
    with pytest.raises(plait.Refusal, match=r"rows.jsonl, line 15\b") as alone:
        corpus.read("cache")
    with pytest.raises(plait.Refusal) as together:
        corpus.on_machines("ab")
    assert str(alone.value) in str(together.value)


def test_the_preview_reads_only_the_rows_that_it_shows(corpus, monkeypatch):
    def preview(*words):
        ended = CliRunner().invoke(app, ["preview", *corpus.words(), *words])
        assert ended.exit_code == 0, ended.output
        return ended.stdout

    monkeypatch.setenv("PLAIT_CACHE", str(corpus.folder / "cache"))
    corpus.edit("def number(n): return print('noise') or (None if n == 1 else random.randrange(99))")
    with monkeypatch.context() as patched:
        patched.setattr(source, "_hash_file", None)
        shown = preview()
        assert rows_of(corpus.calls()) == list(range(6)) and not (corpus.folder / "cache/tokens").exists()
        assert "Row 5:" in shown and "the first 5 rows only" in shown
        first = preview("--json", "--rows", "3").splitlines()
        assert len(corpus.calls()) == 4
    whole = preview("--all")
    assert whole.partition("tokens  rows")[0] == shown.partition("tokens  rows")[0] and "only" not in whole
    lines = preview("--json").splitlines()
    assert lines[:3] == first and len(lines) == ROWS - 1

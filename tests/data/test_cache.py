"""The token cache: fresh, private, bounded, and kept through a stop."""

import errno
import fcntl
import gc
import json
import os
import signal
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import plait
from plait.data import prepare
from plait.data.cache import load_or_build
from plait.data.group_tokenizer import GroupTokenizer
from plait.data.readers.source import Source
from plait.data.store import TokenStoreWriter
from tests.support.data import dataset_rows, read_rows
from tests.support.objectives import write_rows
from tests.support.runs import command, process_tree, started, wait_until

DAY = 24 * 3600


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/tokens"


@pytest.fixture
def read(tmp_path, gpt2_folder):
    def read(rows, *words, code=None, name="rows.jsonl"):
        if code:
            (tmp_path / "edit.py").write_text(code)
            words = (*words, f"data.transform={tmp_path}/edit.py:edit")
        return read_rows(gpt2_folder, tmp_path / name, rows, *words)

    return read


@pytest.fixture
def tokenized(monkeypatch):
    """The first line of each group of ten rows that has been tokenized. It stops before those in `stops`."""
    call = GroupTokenizer.__call__

    class Lines(list):
        stops = ()

    def counted(self, rows):
        if (line := int(rows[0].place.split()[-1])) in lines.stops:
            raise KeyboardInterrupt
        lines.append(line)
        return call(self, rows)

    monkeypatch.setattr(prepare, "_GROUP_ROWS", 10)
    monkeypatch.setattr(GroupTokenizer, "__call__", counted)
    return (lines := Lines())


def firsts(rows):
    return [ids[0] for ids, _ in dataset_rows(rows)]


@pytest.mark.parametrize(
    "code",
    [
        "N = int(open(os.path.join(HERE, 'lists', 'n')).read())\ndef edit(row): return ids(N)",
        "def edit(row): return ids(int((Path(HERE) / 'lists' / 'n').read_text()))",
        "def edit(row): return ids(len(os.listdir(HERE + '/lists')))",
        "import pyarrow.parquet as pq\ndef edit(row): return ids(len(pq.read_table('n.parquet')))",
        "def edit(row): return ids(int(os.environ['FIRST']))",
    ],
    ids=["at import", "for each row", "a folder", "compiled code", "a variable"],
)
def test_rows_are_fresh_after_a_change_to_what_the_transform_reads(read, tmp_path, monkeypatch, tokenized, code):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lists").mkdir()
    start = "import os\nfrom pathlib import Path\nHERE = os.path.dirname(__file__)\n"
    code = start + "def ids(first): return {'input_ids': [first, 1]}\n" + code
    for first in (2, 3):
        if "FIRST" in code:
            monkeypatch.setenv("FIRST", str(first))
        (tmp_path / "lists/n").write_text(str(first))
        (tmp_path / f"lists/{first}").touch()
        pq.write_table(pa.table({"a": [0] * first}), "n.parquet")
        assert [firsts(read([{"a": 1}], code=code)) for _ in range(2)] == [[first]] * 2
    assert tokenized == [1, 1]


def test_a_file_that_changes_after_it_is_hashed_gives_fresh_rows_then_and_later(read, tmp_path, monkeypatch):
    whole, identity, versions = [{"input_ids": [n, 1]} for n in range(4)], Source.fingerprint, [1]

    def hashed_and_changed(source, **options):
        found = identity(source, **options)
        if versions:
            write_rows(tmp_path / "rows.jsonl", whole[: versions.pop()])
        return found

    monkeypatch.setattr(Source, "fingerprint", hashed_and_changed)
    code = "seen = set()\ndef edit(row): return None if str(row) in seen else seen.add(str(row)) or row"
    assert firsts(read(whole, code=code)) == [0]
    assert firsts(read(whole, code=code)) == [0, 1, 2, 3]
    versions += [3, 2]
    with pytest.raises(plait.Refusal, match="keeps changing"):
        read(whole[1:], code=code)


@pytest.mark.parametrize("words", [[], ["train.objective=grpo", "grpo.reward=unused"]], ids=["text", "prompts"])
@pytest.mark.parametrize(("torn", "again"), [(0, [31]), (5, [21, 31])], ids=["stopped", "killed"])
def test_tokenizing_goes_on_where_it_was_stopped(read, home, tmp_path, monkeypatch, tokenized, words, torn, again):
    rows = [{"n": n % 37, "id": 2.5} for n in range(43)]
    code = (
        "seen = set()\ndef edit(row):\n    if row['n'] not in seen:\n        seen.add(row['n'])\n"
        "        return row | {'text': 'the cat ' * (1 + row['n'] % 5)}"
    )
    tokenized.stops = (31,)
    with pytest.raises(KeyboardInterrupt):
        read(rows, *words, code=code)
    assert "rows.jsonl (unfinished)" in command("cache").stdout
    (kept,) = home.glob("*/unfinished")
    os.truncate(kept, kept.stat().st_size - torn)
    tokenized.stops = ()
    resumed = read(rows, *words, code=code)
    assert tokenized == [1, 11, 21, *again]
    assert len(list(home.iterdir())) == 1
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "other"))
    unbroken = read(rows, *words, code=code)
    assert (resumed.fingerprint(), resumed.summary) == (unbroken.fingerprint(), unbroken.summary)


def test_kept_tokens_are_not_used_for_other_rows(read, tmp_path, tokenized):
    rows = [{"n": n} for n in range(40)]
    code = f"def edit(row): return {{'input_ids': [min(row['n'], int(open('{tmp_path}/most').read())), 1]}}"
    (tmp_path / "most").write_text("99")
    tokenized.stops = (31,)
    with pytest.raises(KeyboardInterrupt):
        read(rows, code=code)
    (tmp_path / "most").write_text("15")
    tokenized.stops = ()
    assert firsts(read(rows, code=code)) == [min(n, 15) for n in range(40)]
    assert tokenized == [1, 11, 21, 1, 11, 21, 31]


@pytest.mark.sweep
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_workers_within_seconds_and_keeps_their_tokens(gpt2_folder, tmp_path, home, number):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": f"the cat {n} sat on the mat " * 20} for n in range(200_000)])
    code = (
        "from plait.data import workers; workers.SECONDS_ALONE = 0; workers.worker_count = lambda: 2\n"
        f"import plait; plait.train({{'model.name': '{gpt2_folder}', 'data.train': '{rows}', "
        f"'train.device': 'cpu', 'output.dir': '{tmp_path}/run'}})"
    )

    def size():
        return sum(file.stat().st_size for file in home.glob("*/unfinished"))

    with started([sys.executable, "-c", code]) as process:
        wait_until(lambda: size() > 0, process)
        alone = size()
        wait_until(lambda: size() > 4 * alone, process)
        family, before = process_tree(process), size()
        process.send_signal(number)
        process.wait(10)
        _, alive = psutil.wait_procs(family[1:], 5)
        assert len(family) > 2 and not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
    assert size() >= before


def test_a_refusal_leaves_nothing_in_the_cache(read, home, tokenized):
    with pytest.raises(plait.Refusal, match="line 21"):
        read([*[{"text": "the cat"}] * 20, {"a": 1}])
    assert not list(home.iterdir())


def test_the_cache_is_the_users_alone(read, home):
    home.mkdir(0o755, parents=True)
    read([{"text": "the cat"}])
    assert {stat.S_IMODE(path.stat().st_mode) for path in [home, *home.rglob("*")]} == {0o700, 0o600}


def test_another_users_cache_is_left_alone(read, home, monkeypatch):
    home.mkdir(parents=True)
    monkeypatch.setattr(os, "getuid", lambda: home.stat().st_uid + 1)
    read([{"text": "the cat"}])
    assert not list(home.iterdir()) and list(home.with_name(f"tokens-{os.getuid()}").iterdir())


def sources():
    return sorted(
        entry["source"].rpartition("/")[2] for entry in json.loads(command("cache", "--json").stdout)["entries"]
    )


def age(home, days):
    for path in home.rglob("*"):
        os.utime(path, (time.time() - days * DAY,) * 2)


def test_what_is_long_unused_is_removed_but_never_what_a_run_holds(read, home, logging_as_it_was):
    live = read([{"text": "a"}], name="live.jsonl")
    for name in ("old", "used"):
        read([{"text": name}], name=f"{name}.jsonl")
    (home / ("0" * 32)).mkdir()  # as an earlier release has left it
    gc.collect()
    age(home, 31)
    read([{"text": "used"}], name="used.jsonl")
    gc.collect()
    assert sources() == ["live.jsonl", "used.jsonl"]
    assert time.strftime("%Y-%m-%d") in next(line for line in command("cache").stdout.splitlines() if "used.j" in line)
    assert "in use" in command("cache", "--clear").stdout
    assert sources() == ["live.jsonl"]
    del live
    gc.collect()
    assert command("cache", "--clear").exit_code == 0
    assert not list(home.iterdir())


def fill(folder, _):
    time.sleep(0.2)
    with TokenStoreWriter(folder) as writer:
        writer.add([np.full((2, 3), 7, "<i4")], 3, str(time.monotonic()))


def test_of_those_who_ask_at_once_one_fills_the_store(home):
    with ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(lambda _: load_or_build("a", "0" * 32, fill), range(4)))
    assert len({store.place(0) for store in stores}) == len(list(home.iterdir())) == 1


def test_without_locks_the_cache_works_and_spares_what_was_used_today(home, monkeypatch, logging_as_it_was):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    with ThreadPoolExecutor(2) as pool:
        assert [store.row(0).sum() for store in pool.map(lambda _: load_or_build("a", "0" * 32, fill), range(2))] == [
            42,
            42,
        ]
    command("cache", "--clear")
    assert sources()
    age(home, 2)
    command("cache", "--clear")
    assert not sources()

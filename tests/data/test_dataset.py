"""From rows of each shape to tokens, and on to batches."""

import json
from itertools import islice

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer
from typer.testing import CliRunner

import plait
from plait.cli.app import app
from plait.distributed import job
from plait.training.inputs import Inputs
from plait.training.recipes import read_recipe
from tests.support.data import dataset_rows, read_rows, targets_of, use_two_workers
from tests.support.objectives import write_rows
from tests.support.runs import metrics_of


@pytest.fixture(scope="module")
def tokenizer(gpt2_folder):
    return AutoTokenizer.from_pretrained(gpt2_folder)


@pytest.fixture
def read(tmp_path, gpt2_folder):
    def read(content, max_length=64, overlong="cut", model=gpt2_folder, name="rows.jsonl", words=()):
        return read_rows(
            model, tmp_path / name, content, f"data.max_length={max_length}", f"data.overlong={overlong}", *words
        )

    return read


@pytest.fixture
def no_tokenizer(tmp_path, gpt2_folder):
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/config.json").write_bytes((gpt2_folder / "config.json").read_bytes())
    return tmp_path / "bare"


@pytest.mark.parametrize("keys", [("prompt", "completion"), ("question", "answer"), ("Inputs", "Targets")])
@pytest.mark.parametrize(
    ("prompt", "completion", "targets"),
    [
        ("the cat", " sat on é", " sat on é</s>"),
        ("Answer: ", "yes", " yes</s>"),  # one token spans the boundary
        ("the cat", " sat</s>", " sat</s>"),
        ("the cat", "", "</s>"),
        ("the cat</s>", "", "</s>"),
    ],
)
def test_the_targets_are_the_completion_and_one_eos(read, tokenizer, keys, prompt, completion, targets):
    ((ids, labels),) = dataset_rows(read([dict(zip(keys, (prompt, completion), strict=True))]))
    assert tokenizer.decode(ids) == prompt + completion.removesuffix("</s>") + "</s>"
    assert tokenizer.decode([label for label in labels if label != -100]) == targets


def test_documents_are_joined_by_eos_and_cut_into_full_blocks(read, tokenizer):
    texts = ["the cat sat on the mat. " * 3, "", "yes or no", "a\u2028b c"]
    rows = dataset_rows(read([{"text": text} for text in texts], max_length=8))
    assert {len(ids) for ids, _ in rows[:-1]} == {8}
    assert tokenizer.decode([token for ids, _ in rows for token in ids]) == "".join(
        f"{text}</s>" for text in texts if text
    )
    assert all(ids == labels for ids, labels in rows)


def test_token_ids_are_used_as_they_are_and_need_no_tokenizer(read, no_tokenizer):
    rows = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": [5, 6], "labels": [-100, -100]},
        {"input_ids": [0, 5, 6], "labels": [-100, -100, 9], "attention_mask": [0, 1, 1]},
    ]
    assert dataset_rows(read(rows, model=no_tokenizer)) == [
        [[5, 6, 7], [5, 6, 7]],
        [[5, 6], [-100, -100]],
        [[5, 6], [-100, 9]],
    ]


def test_overlong_rows_are_cut_dropped_or_refused(read):
    rows = [{"input_ids": [5, 6]}, {"input_ids": [5, 6, 7, 8]}]
    cut, dropped = read(rows, 3, "cut"), read(rows, 3, "drop")
    assert ([ids for ids, _ in dataset_rows(cut)], cut.summary.counts["overlong"]) == ([[5, 6], [5, 6, 7]], 1)
    assert ([ids for ids, _ in dataset_rows(dropped)], dropped.summary.counts["overlong"]) == ([[5, 6]], 1)
    with pytest.raises(plait.Refusal, match=r"line 2: the row has 4 tokens.*data\.max_length=4"):
        read(rows, 3, "error")


def test_a_file_as_windows_saves_it_gives_the_same_rows(read):
    clean = '{"text": "café"}\n{"prompt": "a", "completion": "b"}\n'
    assert dataset_rows(read("\ufeff" + clean.replace("\n", "\r\n \r\n").rstrip())) == dataset_rows(read(clean))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            '{"q": "a", "id": 7, "the A": "b"}',
            "has 'q', 'id', 'the A'.*data.columns.prompt=q 'data.columns.completion=the A'",
        ),
        ('{"body": "a"}', "data.columns.text=body"),
        ('{"turns": [{"role": "user"}]}', "data.columns.messages=turns"),
        ('{"messages": [{"role": "user"}]}', "as message 1.*`role` and `content`"),
        ('{"messages": [{"role": "robot", "content": ""}]}', "the role 'robot'"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "it has no vision tower"),
        ('{"messages": "Hello"}', "the text 'Hello'"),
        ('{"text": "\\ud83d"}', "half of a character"),
        ('{"prompt": "a", "completion": null}', r"'completion' \(null\)"),
        ('{"question": "a", "answer": NaN}', "`answer` is nan"),
        ('{"question": "a", "answer": {"text": "b"}}', "`role` and `content`"),
        ('{"prompt": "a", "completion": null, "text": "b"}', "Fill in what is null"),
        ('[{"role": "user", "content": "a"}]', "a single message"),
        ('{"input_ids": [1, 2.5]}', "list of whole numbers"),
        ('{"input_ids": [1, 2], "labels": [2]}', "equally long"),
        ('{"input_ids": [1, 301]}', r"`input_ids` has 301.*0 to 300.*model\.config\.vocab_size=302"),
        ('{"input_ids": [1, 301], "labels": [1, 301]}', "`input_ids` has 301"),
        ('{"input_ids": [1, 2], "labels": [1, 301]}', "`labels` has 301"),
        ('{"prompt_ids": [1], "chosen_ids": [301], "rejected_ids": [2]}', "`chosen_ids` has 301"),
        ('{"input_ids": [1, 2], "labels": [-1, 2]}', "`labels` has -1"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_named_by_file_and_line(read, line, message):
    with pytest.raises(plait.Refusal, match=rf"rows\.jsonl, line 3: .*{message}"):
        read(b'{"text": "fine"}\n\n' + line.encode())


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "it is empty"),
        ([{"input_ids": [5]}, {"input_ids": [5, 6], "labels": [5, -100]}], "none has a target"),
        ([{"prompt": "a long prompt " * 20, "completion": "b"}], r"longer than data\.max_length=64"),
    ],
)
def test_a_file_without_usable_rows_is_refused(read, rows, message):
    with pytest.raises(plait.Refusal, match=f"data.train=.* has no usable rows: .*{message}"):
        read(rows)


def test_text_without_a_tokenizer_is_refused(read, no_tokenizer):
    with pytest.raises(plait.Refusal, match=r"line 1: .*no tokenizer files"):
        read([{"text": "a"}], model=no_tokenizer)


def test_each_epoch_has_every_row_once_in_an_order_of_its_own(read):
    dataset = read([{"input_ids": [row, 1]} for row in range(10)])

    def order(shuffle, seed):
        return [batch["input_ids"][:, 0].tolist() for batch in islice(dataset.iter_batches(4, shuffle, seed), 6)]

    assert order(False, 0) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]] * 2
    shuffled = order(True, 0)
    first, second = ([row for batch in epoch for row in batch] for epoch in (shuffled[:3], shuffled[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert shuffled == order(True, 0) != order(True, 1)


@pytest.mark.parametrize(
    ("row", "words", "text", "targets"),
    [
        (
            {"Q": "the", "a": " cat", "text": "no"},
            ["data.columns={prompt: q, completion: A}"],
            "the cat</s>",
            " cat</s>",
        ),
        ({"q": "the", "answer": " cat"}, ["data.columns.prompt=q"], "the cat</s>", " cat</s>"),
        ({"prompt": "a", "completion": "b", "007": "cat"}, ["data.columns.text=007"], "cat</s>", "cat</s>"),
        ({"instruction": "the", "output": " cat"}, ["data.columns.prompt=instruction"], "the cat</s>", " cat</s>"),
        ({"prompt": "the", "chosen": " cat", "rejected": " mat"}, [], "the cat</s>", " cat</s>"),
        ({"Instruction": "a", "input": "b", "output": "c"}, [], "### User\na\n\nb\n\n### Assistant\nc</s>", "c</s>"),
        ({"instruction": "a", "input": "", "output": "c"}, [], "### User\na\n\n### Assistant\nc</s>", "c</s>"),
        ({"instruction": "a", "input": "", "answer": 4}, [], "### User\na\n\n### Assistant\n4</s>", "4</s>"),
        (
            {"instruction": "a", "input": "", "chosen": "c", "rejected": ""},
            [],
            "### User\na\n\n### Assistant\nc</s>",
            "c</s>",
        ),
        (
            {"question": "a", "answer": "c"},
            ["data.columns.instruction=question"],
            "### User\na\n\n### Assistant\nc</s>",
            "c</s>",
        ),
        ({"prompt": None, "completion": None, "text": "cat"}, [], "cat</s>", "cat</s>"),
        ({"input_ids": [1, 2], "completion_mask": [0, 1]}, [], "<s></s>", "</s>"),
        ({"prompt": "Answer: ", "completion": "7"}, [], "Answer: 7</s>", " 7</s>"),
    ],
)
def test_columns_are_found_or_named(read, tokenizer, row, words, text, targets):
    ((ids, labels),) = dataset_rows(read([row], words=words))
    assert (tokenizer.decode(ids), "".join(targets_of(tokenizer, labels))) == (text, targets)


def test_a_table_without_a_header_says_what_to_set_and_then_is_read(read, tokenizer):
    table = 'Is "the cat" on the mat, or is it somewhere else today?\t007\t It sat on the mat all day long.\n'
    with pytest.raises(plait.Refusal, match=r"data\.columns\.prompt=0"):
        read(table * 3, name="rows.tsv")
    rows = read(table, name="rows.tsv", words=["data.columns.prompt=0", "data.columns.completion=1"])
    assert targets_of(tokenizer, dataset_rows(rows)[0][1]) == ["007</s>"]


def test_a_long_text_file_has_the_tokens_of_the_whole(read, tokenizer):
    text = "the cat  sat on\nthe mat é. " * 12_000
    rows = dataset_rows(read(text, name="book.txt"))
    assert [token for ids, _ in rows for token in ids] == [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]


def test_a_prompt_is_given_at_generation_as_it_was_in_training(read):
    row = {"prompt": "Answer: ", "completion": "yes"}
    ((ids, labels),) = dataset_rows(read([row]))
    ((prompt, _),) = dataset_rows(read([row], words=["train.objective=grpo", "grpo.reward=unused"]))
    assert prompt == ids[: labels.count(-100)]


def test_a_token_across_the_boundary_is_a_target_and_is_counted(read, tokenizer, caplog):
    ((_, labels),) = dataset_rows(read([{"prompt": "the c", "completion": "at"}]))
    assert targets_of(tokenizer, labels) == [" cat</s>"]
    assert "1 row in which one token spans" in caplog.text


def test_a_transform_edits_and_drops_rows_and_an_edit_to_it_counts(read, tmp_path):
    rows, words = [{"n": number} for number in range(4)], [f"data.transform={tmp_path}/edit.py:edit"]
    for last in (8, 9):
        (tmp_path / "edit.py").write_text(
            f"def edit(row): return {{'input_ids': [row['n'], {last}]}} if row['n'] % 2 else None"
        )
        assert [ids for ids, _ in dataset_rows(read(rows, words=words))] == [[1, last], [3, last]]
    for body, message in [
        ("1 / row['n']", r"(?s)line 1: ZeroDivision.*rows.jsonl, line 1"),
        ("[]", "returned a list"),
        ("None", "dropped them all"),
    ]:
        (tmp_path / "edit.py").write_text(f"def edit(row): return {body}")
        with pytest.raises(plait.Refusal, match=message):
            read(rows, words=words)


def test_rows_are_tokenized_once_and_again_when_they_or_the_cache_change(read, tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "edit.py").write_text(
        f"def edit(row): return print(file=open({str(tmp_path / 'calls')!r}, 'a')) or row"
    )

    def ids_and_calls(ids):
        rows = read([{"input_ids": ids}], words=[f"data.transform={tmp_path}/edit.py:edit"])
        return dataset_rows(rows)[0][0], len((tmp_path / "calls").read_text())

    assert [ids_and_calls(ids) for ids in ([5, 6], [5, 6], [5, 7])] == [([5, 6], 1), ([5, 6], 1), ([5, 7], 2)]
    for file in (tmp_path / "cache").rglob("rows"):
        file.write_bytes(b"")
    assert ids_and_calls([5, 7]) == ([5, 7], 3)


@pytest.mark.sweep
def test_worker_processes_give_the_same_rows_and_errors(read, tmp_path, monkeypatch):
    rows = [{"text": f"the cat {n}"} if n % 3 else {"instruction": "yes", "output": str(n)} for n in range(4000)]
    alone = dataset_rows(read(rows))
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    use_two_workers(monkeypatch)
    assert dataset_rows(read(rows)) == alone
    with pytest.raises(plait.Refusal, match="line 4001: the row has 'x'"):
        read([*rows, {"x": 1}])


@pytest.mark.slow
def test_slow_tokenizing_is_no_hang(gpt2_folder, tmp_path):
    (tmp_path / "slow.py").write_text("import time\ndef edit(row): return time.sleep(4) or row")
    (tmp_path / "rows.txt").write_text("the cat sat")
    data = {"train": tmp_path / "rows.txt", "transform": f"{tmp_path}/slow.py:edit"}
    settings = {"model.name": gpt2_folder, "layout.data": 2, "train.hang_timeout": 3, "train.device": "cpu"}
    assert len(metrics_of(plait.train(settings | {"data": data, "output.dir": tmp_path / "run"}))) == 1


@pytest.mark.parametrize("shuffle", [False, True])
def test_sources_mix_by_weight_and_resume_anywhere(read, tmp_path, shuffle):
    (tmp_path / "few.jsonl").write_text("".join(json.dumps({"ids": [100 + n, 1]}) + "\n" for n in range(2)))
    sources = [
        {"path": str(tmp_path / "rows.jsonl")},
        {"path": str(tmp_path / "few.jsonl"), "weight": 3, "columns": {"input_ids": "ids"}},
    ]
    rows = read([{"input_ids": [n, 1]} for n in range(10)], words=[f"data.train={json.dumps(sources)}"])

    def order(skipped):
        return [
            batch["input_ids"][:, 0].tolist()
            for batch in islice(rows.iter_batches(4, shuffle, 0, skipped), 10 - skipped)
        ]

    assert [sum(first >= 100 for first in batch) for batch in order(0)] == [3] * 10
    assert sorted(first for batch in order(0) for first in batch if first < 100) == list(range(10))
    assert order(4) == order(0)[4:]


def test_a_share_is_held_out_and_never_trained_on(gpt2_folder, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [n, 1]} for n in range(20)])
    recipe = read_recipe({"model.name": gpt2_folder, "data.train": rows}, ["data.eval=0.2"])
    job.join("cpu")
    kept, held = ({ids[0] for ids, _ in dataset_rows(own)} for own in Inputs(recipe).rows("examples", True))
    assert (len(held), kept | held, kept & held) == (4, set(range(20)), set())
    assert read_recipe(recipe.model_dump()) == recipe
    write_rows(tmp_path / "rows.jsonl", [{"input_ids": [n, 1]} for n in range(20, -1, -1)])
    assert {ids[0] for ids, _ in dataset_rows(Inputs(recipe).eval_rows("examples", True))} <= held | {20}


def test_an_empty_completion_is_counted(read, caplog):
    read([{"question": "q", "response": ""}])
    assert "1 row whose completion is empty" in caplog.text


def test_a_tokenizers_special_tokens_come_once_and_end_no_prompt(read, no_tokenizer, gpt2_folder):
    marking = AutoTokenizer.from_pretrained(gpt2_folder, bos_token="<s>")
    marking.backend_tokenizer.post_processor = TemplateProcessing("<s> $A </s>", None, [("<s>", 1), ("</s>", 2)])
    marking.save_pretrained(no_tokenizer)
    rows = [{"prompt": start + "the", "completion": " cat"} for start in ("", "<s>")]
    examples = dataset_rows(read(rows, model=no_tokenizer))
    prompts = dataset_rows(read(rows, model=no_tokenizer, words=["train.objective=grpo", "grpo.reward=unused"]))
    assert [marking.decode(ids) for ids, _ in examples + prompts] == ["<s>the cat</s>"] * 2 + ["<s>the"] * 2


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("data.eval=1.5", "a share below 1"),
        ("data.train=[{path: a, wieght: 1}]", "`wieght` is wrong.*path, config, split"),
        ("data.train=[{path: a, weight: -1}]", "`weight` is wrong"),
        ("data.columns.question=q", "'question' is no part.*prompt, completion"),
        ("data.columns.prompt=q", "data.columns.prompt=q is none of them"),
        ("data.columns.labels=labs", "labels=labs, but .* has no such column. It has input_ids"),
        ("data.eval=0.5", "would leave no row"),
    ],
)
def test_bad_data_settings(read, word, message):
    with pytest.raises(plait.Refusal, match=message):
        read([{"input_ids": [1, 2]}], words=[word])


def test_preview(gpt2_folder, tmp_path, logging_as_it_was):
    rows = [{"prompt": "[red]\x1b[2J", "completion": " yes"}, {"input_ids": [5] * 70, "labels": [-100] * 70}]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    words = ["preview", f"model.name={gpt2_folder}", f"data.train={file}", "data.max_length=64"]
    shown = CliRunner().invoke(app, words).stdout
    assert "[red]\\x1b[2J« yes</s>»" in shown
    assert "1 too long, 1 without targets" in shown
    lines = CliRunner().invoke(app, [*words, "--json"]).stdout.splitlines()
    assert json.loads(lines[1]) == {"input_ids": [5] * 64, "labels": [-100] * 64}
    assert len(CliRunner().invoke(app, [*words, "--json", "--rows", "1"]).stdout.splitlines()) == 1

"""Each column and each token of a row is trained on, or left out by a setting."""

import json
import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

import plait
from plait.errors import Undecided
from plait.training.api import start_preparation
from plait.training.recipes import read_recipe
from tests.support.data import dataset_rows, read_rows, targets_of
from tests.support.models import save_with_tokenizer
from tests.support.objectives import write_rows
from tests.support.runs import metrics_of

PAIR = {"question": "the cat", "answer": " sat"}
CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]
GRPO = ["train.objective=grpo", "grpo.reward=unused"]


@pytest.fixture(scope="module")
def tokenizer(gpt2_folder):
    return AutoTokenizer.from_pretrained(gpt2_folder)


@pytest.fixture
def read(tmp_path, gpt2_folder):
    def read(content, *words, name="rows.jsonl", model=gpt2_folder):
        return read_rows(model, tmp_path / name, content, *words)

    return read


def advised(refusal):
    return [shlex.split(word)[0] for word in re.findall(r"set ('[^ ]*'|data\.columns\.\w+=\w+)", str(refusal))]


@pytest.mark.parametrize(
    ("row", "more", "words"),
    [
        (PAIR, {"context": "a mat"}, []),
        (PAIR, {"context": "sat"}, []),
        (PAIR, {"system": "a"}, []),
        (PAIR, {"choices": ["yes", "no"]}, []),
        (PAIR, {"A": 1, "B": 2}, []),
        (PAIR, {"choices": ["the", "cat"]}, []),
        (PAIR, {"expression": "12*(3+4)", "nums": [3, 4]}, []),
        (PAIR, {"patient_notes": "a long text " * 9, "task": "Translate this to French"}, []),
        ({"instruction": "Translate", "target": "the cat"}, {"source": "le chat"}, []),
        (PAIR, {"document": "a mat"}, GRPO),
        (PAIR, {"train": False}, []),
        (PAIR, {"label": False}, ["data.columns.prompt=question", "data.columns.completion=answer"]),
        ({"text": "the cat"}, {"body": "猫坐在垫子上"}, []),
        ({"input_ids": [5, 6, 7]}, {"prompt_length": 2}, []),
        (PAIR, {"weight": 0}, ["data.columns.prompt=question", "data.columns.completion=answer"]),
        (PAIR, {"never_heard_of": "yes", "solution": "so it sat"}, []),
        (PAIR, {"source": "a long text " * 9}, []),
        (PAIR, {"label": False, "loss_weight": 0}, []),
        (PAIR, {"text": "on a mat the cat sat"}, []),
        (PAIR, {"context": "a mat"}, ["data.columns.prompt=question", "data.columns.completion=answer"]),
        (PAIR, {"choices": ["yes", "no"]}, GRPO),
        ({"messages": [{"role": "system", "content": "yes"}, *CHAT]}, {"system": "no"}, []),
        ({"messages": CHAT}, {"response": "no"}, []),
        ({"instruction": "a", "input": "b", "output": "c"}, {"context": "a mat"}, []),
        ({"instruction": "a"}, {"question": "the cat"}, GRPO),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, {"system": "yes"}, ["train.objective=dpo"]),
        ({"input_ids": [5, 6]}, {"loss_mask": [0, 0], "position_ids": [1, 0]}, []),
        ({"text": "the cat"}, {"summary": "a cat sat"}, []),
    ],
    ids=lambda value: "+".join(value)[:30],
)
def test_a_column_with_content_is_refused_until_a_setting_decides(read, row, more, words):
    with pytest.raises(Undecided, match=rf"line 2: `{next(iter(more))}`.* would be left out") as refused:
        read([row, row | more], *words)
    assert (refused.value.leaving_out, refused.value.source) == ({"ignore": list(more)}, ("data.train", 0))
    assert dataset_rows(read([row, row | more], *words, advised(refused.value)[-1])) == dataset_rows(
        read([row, row], *words)
    )


@pytest.mark.parametrize(
    ("row", "more", "words"),
    [
        (PAIR, {"id": "a-1", "promptId": "x", "Source": "the web", "n": "0.5", "stars": 3, "meta": {"a": "b"}}, []),
        (PAIR, {"Remarks": "It is too easy.", "stars": "(1 234,5)", "votes": "#DIV/0!", "views": "N/A"}, []),
        (PAIR, {"context": " ", "system": None, "choices": [], "text": "the cat sat"}, []),
        (PAIR, {"anything": "a mat"}, ["data.columns.prompt=question", "data.columns.completion=answer"]),
        (PAIR, {"tests": ["assert a"], "solution": "so it sat"}, GRPO),
        ({"messages": CHAT}, {"prompt": "the cat", "category": "Open QA"}, []),
        ({"messages": [{"role": "system", "content": "yes"}, *CHAT]}, {"system": "yes"}, []),
        ({"instruction": "a", "output": "c"}, {"text": "Below is an instruction that describes a task. a c"}, []),
        ({"text": "the cat"}, {"title": "On cats", "label": 1, "dump": "CC-MAIN-2024", "url": "a.org/b"}, []),
        ({"input_ids": [5, 6]}, {"text": "the cat", "token_type_ids": [0, 0]}, []),
        ({"input_ids": [5, 6]}, {"special_tokens_mask": [1, 0], "position_ids": [0, 1]}, []),
    ],
    ids=lambda value: "+".join(value)[:30],
)
def test_metadata_and_repeats_need_no_setting(read, row, more, words):
    assert dataset_rows(read([row | more], *words)) == dataset_rows(read([row], *words))


@pytest.mark.parametrize(
    ("more", "text"),
    [
        ({"context": "a mat"}, "a mat\n\nthe cat sat</s>"),
        ({"my choices": ["yes", "no"]}, "yes\nno\n\nthe cat sat</s>"),
        ({"system": "yes"}, "### System\nyes\n\n### User\nthe cat\n\n### Assistant\n sat</s>"),
    ],
)
def test_the_advice_puts_the_column_into_the_prompt(read, tokenizer, more, text):
    with pytest.raises(Undecided) as refused:
        read([PAIR | more])
    word = shlex.split(re.search(r"set (.*?)(, or use|\.\n)", str(refused.value))[1])[0]
    ((ids, labels),) = dataset_rows(read([PAIR | more], word))
    assert (tokenizer.decode(ids), targets_of(tokenizer, labels)) == (text, [" sat</s>"])


def test_the_advice_keeps_a_solution_out_of_the_prompt(read, tokenizer):
    row = PAIR | {"solution": " so it sat"}
    with pytest.raises(Undecided) as refused:
        read([row])
    ((ids, labels),) = dataset_rows(read([row], advised(refused.value)[0]))
    assert (tokenizer.decode(ids), targets_of(tokenizer, labels)) == ("the cat so it sat</s>", [" so it sat</s>"])


def test_a_sources_own_ignore_adds_to_the_common_columns_and_rewards_still_get_it(read, tmp_path, tokenizer):
    sources = [{"path": str(tmp_path / "rows.jsonl"), "columns": {"ignore": "choices"}}]
    row = {"q": "the cat", "hint": "a", "choices": ["b"], "context": "c"}
    words = [f"data.train={json.dumps(sources)}", "data.columns={prompt: [hint, q], ignore: context}", *GRPO]
    (prompt,) = next(read([row], *words).sequential_batches(1))["prompts"]
    assert (prompt.text, prompt.columns) == ("a\n\nthe cat", row)


@pytest.mark.parametrize("typed", ["2.5", "2.50", "10", "1e3", "-0.10", "0.1234567890123456789012", "true"])
def test_a_number_is_read_as_it_was_typed(read, tokenizer, typed):
    ((_, labels),) = dataset_rows(read(f'{{"question": "a\\n", "answer": {typed}}}'))
    assert targets_of(tokenizer, labels) == [f"{typed}</s>"]


def test_a_number_of_32_bits_is_read_as_it_was_typed(read, tokenizer):
    pq.write_table(
        pa.table({"question": ["a\n"], "answer": pa.array([2.1], pa.float32())}), out := pa.BufferOutputStream()
    )
    ((_, labels),) = dataset_rows(read(out.getvalue().to_pybytes(), name="rows.parquet"))
    assert targets_of(tokenizer, labels) == ["2.1</s>"]


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [("the cat sat on", " the mat", " yes"), ("the cat:", " é", " 7"), ("a\n", "b", "c c"), ("", "yes", "no")],
)
def test_the_shared_beginning_of_a_text_pair_is_its_prompt(read, prompt, chosen, rejected):
    inside = read([{"chosen": prompt + chosen, "rejected": prompt + rejected}], "train.objective=dpo")
    apart = read([{"prompt": prompt, "chosen": chosen, "rejected": rejected}], "train.objective=dpo")
    assert dataset_rows(inside) == dataset_rows(apart)
    assert not prompt or dataset_rows(inside)[0][1][0] == -100


def test_ipo_has_the_same_gradient_with_the_prompt_inside_both_sides(gpt2_folder, tmp_path):
    def norm(name, row):
        settings = {"model.name": gpt2_folder, "data.train": write_rows(tmp_path / f"{name}.jsonl", [row])}
        settings |= {"train": {"objective": "dpo", "device": "cpu"}, "dpo.loss_type": "ipo"}
        return metrics_of(plait.train(settings | {"output.dir": tmp_path / name}))[0]["grad_norm"]

    prompt = "the cat sat on the mat " * 3 + "or"
    inside = norm("inside", {"chosen": f"{prompt} yes", "rejected": f"{prompt} 7"})
    assert inside == norm("apart", {"prompt": prompt, "chosen": " yes", "rejected": " 7"}) > 0


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("long"), "llama", max_position_embeddings=2**17)


def test_without_max_length_no_row_is_cut_and_text_has_blocks_of_4096(read, long_model, tokenizer):
    rows = dataset_rows(read([{"prompt": "7" * 4998, "completion": "7"}, {"text": "7" * 9000}], model=long_model))
    assert [len(ids) for ids, _ in rows] == [5000, 4096, 4096, 809]
    assert targets_of(tokenizer, rows[0][1]) == ["7</s>"]


def test_a_row_past_the_models_limit_is_refused_until_a_setting_decides(read):
    rows = [{"input_ids": [5] * 64}, {"input_ids": [5] * 65}]
    with pytest.raises(plait.Refusal, match=r"line 2: .*65 tokens.*model's 64 positions.*max_length=64.*overlong=drop"):
        read(rows)
    assert [len(ids) for ids, _ in dataset_rows(read(rows, "data.max_length=64"))] == [64, 64]
    assert [len(ids) for ids, _ in dataset_rows(read(rows, "data.overlong=drop"))] == [64]


def test_text_is_not_made_into_one_endless_row(read, long_model):
    with pytest.raises(plait.Refusal, match=r"blocks of data\.max_length=1000000000.*131072 or less"):
        read([{"text": "the cat"}], "data.max_length=1000000000", model=long_model)
    assert len(read([PAIR], "data.max_length=1000000000", model=long_model)) == 1


def test_the_advice_on_a_folder_reads_all_of_it_or_one_file(gpt2_folder, tmp_path):
    for name, count in {"nutrition": 100, "sleep": 100, "personal-training": 16}.items():
        write_rows(tmp_path / f"{name}.jsonl", [PAIR] * count)

    def size(*words):
        return len(start_preparation(read_recipe({"model.name": gpt2_folder, "data.train": tmp_path}, words), True)[0])

    with pytest.raises(Undecided) as refused:
        size()
    assert [size(word) for word in re.findall(r"set '(.*)'", str(refused.value))] == [216, 16]


def test_a_batchs_rows_are_known_by_their_places(read):
    rows = read([*({"input_ids": [line, 1]} for line in range(1, 6)), {"text": "7" * 70}, {"text": "7" * 70}])
    lines = [[int(place.split()[-1]) for place in rows.batch_locations(3, False, 0, step)] for step in (1, 2, 3, 4)]
    assert lines == [[1, 2, 3], [4, 5, 6], [6, 7], [1, 2, 3]]
    firsts = next(rows.iter_batches(3, True, 7, skipped=4))["input_ids"][:, 0].tolist()
    for first, place in zip(firsts, rows.batch_locations(3, True, 7, 5), strict=True):
        assert first > 5 or place == f"rows.jsonl, line {first}"

"""A user's objective gets every column of the data."""

import base64

import pytest
import torch

import plait
from plait.training.api import start_preparation
from plait.training.recipes import read_recipe
from tests.support.objectives import PREFERENCES, PROMPTS, run_of, weights_of, write_rows
from tests.support.parity import on_ranks
from tests.support.pictures import draw_picture
from tests.support.processors import save_toy
from tests.support.runs import PAIRS, metrics_of

OWN = """
import plait, torch

class Weighted(plait.Objective):
    def loss(self, out, rows):
        weights = self.numbers(rows, "weight", default=1)[:, None] * out.mask
        return plait.Loss(-(weights * out.logprobs).sum(), weights.sum())

class Unjoined(Weighted):
    joins_documents = False

class OfPairs(Weighted):
    reads = "pairs"

class OfPrompts(plait.Objective):
    reads = "prompts"

    def __init__(self, setup):
        self.engine = setup.policy()
        self.rollouts = setup.rollouts(lambda wanted: wanted)

    def prepare(self, batch):
        assert batch["wanted"] == [row.columns["wanted"] for row in batch["prompts"]]
        order = torch.arange(2 * len(batch["wanted"])).roll(1)
        return {key: value[order].clone() for key, value in self.rollouts(batch, per_prompt=2).items()}

    def loss(self, out, rows):
        rows = {key: value.to(out.mask.device) for key, value in rows.items()}
        agree = (self.numbers(rows, "wanted") == rows["rewards"]) & (self.numbers(rows, "data/rewards") == 7)
        return plait.Loss(-out.logprobs.sum(), len(agree), {"agree": agree.sum()})
"""
WEIGHTED = [row | {"weight": number % 3} for number, row in enumerate(PAIRS[:4])]


@pytest.fixture
def settings(gpt2_folder, tmp_path):
    def settings(name, *sources, **more):
        (tmp_path / "own.py").write_text(OWN)
        files = [write_rows(tmp_path / f"{number}.jsonl", rows) for number, rows in enumerate(sources)]
        objective = name if name.islower() else f"{tmp_path}/own.py:{name}"
        return run_of("sft", gpt2_folder, tmp_path) | {"train.objective": objective, "data.train": files} | more

    return settings


def dataset_of(settings):
    return start_preparation(read_recipe(settings), is_strict=True)[0]


def batch_of(settings):
    return next(dataset_of(settings).sequential_batches(64))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_weight_counts_as_so_many_copies_of_its_row(ranks, settings, tmp_path):
    copies = [row for row in WEIGHTED for _ in range(row["weight"])]
    plain = settings("sft", copies) | {"data.columns.ignore": "weight", "output.dir": str(tmp_path / "plain")}
    expected = weights_of(plait.train(plain | {"train.steps": 1}))
    own = settings("Weighted", WEIGHTED) | {"train.steps": 1, "layout.micro_batch_tokens": 24}
    run = on_ranks(ranks, plait.train, own | {"layout.data": ranks}) if ranks > 1 else plait.train(own)
    torch.testing.assert_close(weights_of(run), expected, rtol=0, atol=1e-9)


def test_columns_come_from_the_cache_with_none_for_what_a_row_lacks(settings, caplog):
    caplog.set_level("INFO", "plait")
    first = [PAIRS[0] | {"weight": 0.5, "group": "a", "position_ids": 3, "meta": {"by": ["x"]}}, PAIRS[1]]
    own = settings("Weighted", first, [{"question": "a", "answer": "b", "rationale": "It is so."}])
    for batch in (batch_of(own), batch_of(own)):
        assert {key: values for key, values in batch.items() if isinstance(values, list)} == {
            **{name: [PAIRS[0][name], PAIRS[1][name], None] for name in ("prompt", "completion")},
            **{"weight": [0.5, None, None], "meta": [{"by": ["x"]}, None, None]},
            **{"data/group": ["a", None, None], "data/position_ids": [3, None, None]},
            **{"question": [None, None, "a"], "answer": [None, None, "b"], "rationale": [None, None, "It is so."]},
        }
    assert "gets that column as `data/group`" in caplog.text
    with pytest.raises(plait.Refusal, match="`context` would be left out"):
        batch_of(settings("Weighted", [PAIRS[0] | {"context": "A mat."}]))


def test_both_sides_of_a_pair_have_its_columns(settings):
    batch = batch_of(settings("OfPairs", [row | {"margin": len(row["prompt"]), "group": 0} for row in PREFERENCES[:2]]))
    assert (batch["margin"], batch["group"].tolist()) == ([7, 7, 11, 11], [0, 0, 1, 1])


def test_prompts_and_their_rollouts_have_the_columns(settings):
    own = settings("OfPrompts", [row | {"rewards": 7} for row in PROMPTS]) | {"generate.max_new_tokens": 2}
    assert metrics_of(plait.train(own | {"train.steps": 1, "layout.micro_batch_tokens": 16}))[0]["agree"] == 1


def test_a_loop_that_expects_tensors_keeps_each_value_with_its_row(settings):
    batch = batch_of(settings("Weighted", [row | {"size": 2 + number} for number, row in enumerate(PAIRS[:4])]))
    sizes, order = torch.tensor(batch["size"])[:, None], torch.tensor([2, 0, 3])
    for change in [
        *(lambda x: x[order], lambda x: x[[1, 0]], lambda x: x[torch.arange(4) > 1], lambda x: x[order.numpy(), :3]),
        *(lambda x: x[1:].to("cpu").clone(), lambda x: x[..., :2], lambda x: x[: x.shape[0] // 2], lambda x: x.flip(0)),
        *(lambda x: x.repeat(2, 1), lambda x: x.repeat_interleave(2, dim=0), lambda x: x.roll(1, 0).chunk(2)[1]),
        *(lambda x: torch.cat([x[2:], x]), lambda x: torch.split(x, [1, 3])[1], lambda x: x.index_select(0, order)),
    ]:
        changed = {key: change(value) for key, value in batch.items()}
        assert changed["size"] == change(sizes)[:, 0].tolist()
    assert torch.arange(9)[batch["size"]].tolist() == sizes.new_tensor(batch["size"]).tolist() == [2, 3, 4, 5]
    with pytest.raises(AttributeError, match=r"self\.numbers"):
        batch["size"].sum()


def test_built_in_objectives_store_no_columns_and_the_tokens_are_the_same(settings):
    rows = [PAIRS[0] | {"id": 1}, {"text": "the cat sat", "id": 2}, {"text": "the mat", "id": 3}]
    plain, own = (dataset_of(settings(name, rows)) for name in ("sft", "Weighted"))
    assert (plain.fingerprint(), plain.columns_digest()) == (own.fingerprint(), None)
    assert list(next(plain.sequential_batches(8))) == ["input_ids", "attention_mask", "labels"]
    assert next(own.sequential_batches(8))["id"] == [1, [2, 3]]


def test_documents_are_joined_unless_they_have_a_weight_or_the_objective_says(settings):
    def column(name, key):
        rows = [{"text": "a" + " cat" * length, key: length} for length in (1, 2, 9)]
        batch = batch_of(settings(name, rows) | {"data.max_length": 8})
        return batch[key], batch["text"]

    assert column("Weighted", "score") == ([[1, 2, 9], [9], [9]], [None] * 3)
    alone = [1, 2, 9, 9], ["a cat", "a cat cat", None, None]
    assert column("Weighted", "weight") == column("Unjoined", "score") == alone


def test_other_values_in_a_column_are_noticed_on_resuming(settings):
    plait.train(settings("Weighted", WEIGHTED) | {"train.steps": 1})
    with pytest.raises(plait.Refusal, match=r"the columns of data\.train have changed"):
        plait.train(settings("Weighted", [row | {"weight": 5} for row in WEIGHTED]))


def test_numbers_takes_what_tables_hold_and_names_what_it_cannot():
    objective = plait.Objective.__new__(plait.Objective)
    objective.engine = type("Engine", (), {"precision": "bf16"})

    def numbers(*values, default=None, name="w"):
        return objective.numbers({"input_ids": torch.zeros(len(values), 2), "w": list(values)}, name, default).tolist()

    assert numbers(2, " 0.5", "1e1", True, "FALSE", "", None, default=3) == [2, 0.5, 10, 1, 0, 3, 3]
    for value, message in ((None, "has no `w`"), ("0,5", "is '0,5'"), ("nan", "is 'nan'"), ([1], "joins_documents")):
        with pytest.raises(plait.Refusal, match=message):
            numbers(value)
    with pytest.raises(plait.Refusal, match=r"no `weight`\. They have input_ids"):
        numbers(1, name="weight")


@pytest.mark.slow
def test_images_come_as_their_names_and_none_is_stored(settings, tmp_path):
    save_toy("qwen3_vl", tmp_path / "model", torch.float64)
    draw_picture(0, (16, 16), tmp_path / "0.png")
    encoded = base64.b64encode((tmp_path / "0.png").read_bytes()).decode()
    rows = [PAIRS[0] | {"image": "0.png", "image_grid_thw": 1, "spare": encoded}, PAIRS[1]]
    batch = batch_of(settings("Weighted", rows) | {"model.name": f"{tmp_path}/model", "data.columns.ignore": "spare"})
    assert [own is None for own in batch["image_inputs"]] == [False, True]
    assert batch["image"][0][0].endswith("0.png")
    assert (batch["spare"], batch["data/image_grid_thw"]) == ([None, None], [1, None])

    late = [{"prompt": "a", "completion": " cat <image>", "image": "0.png", "label": True}]
    with pytest.raises(plait.Refusal, match="line 1: the completion has an image"):
        batch_of(settings("kto", late) | {"model.name": f"{tmp_path}/model"})

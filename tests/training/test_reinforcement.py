"""PPO and GRPO against loops over single tokens of the stock model, and the rewards that they are given."""

import copy
import json
from functools import partial
from statistics import fmean, stdev

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import plait
from plait.kernels.fp64 import force_fp64
from plait.training.rl.rewards.classifier import ClassifierInput, RewardClassifier
from tests.support.objectives import PROMPTS, REWARD, rollouts_in, run_of, weights_of, write_rows
from tests.support.parity import assert_bit_equal
from tests.support.runs import as_arguments, command, metrics_of, status_of

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

TEMPERATURE, BETA, RATE = 0.6, 0.3, 0.2
BY_SGD = {"optimizer": {"name": "sgd", "lr": RATE, "eps": 1e-8}, "train.clip": 0.5, "generate.temperature": TEMPERATURE}


class ByHand:
    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
        self.first, self.tokenizer = copy.deepcopy(self.model), AutoTokenizer.from_pretrained(folder)
        self.value = torch.zeros(25, dtype=torch.float64, requires_grad=True)

    def read(self, model, prompt, new):
        """For each new token its log-probability, the entropy and the value before it."""
        found = []
        for place, token in enumerate(new):
            with force_fp64(torch.float64):
                out = model(torch.tensor([self.tokenizer.encode(prompt) + new[:place]]), output_hidden_states=True)
            odds = torch.distributions.Categorical(logits=out.logits[0, -1] / TEMPERATURE)
            value = out.hidden_states[-1][0, -1] @ self.value[:-1] + self.value[-1]
            found.append((odds.logits[token], odds.entropy().item(), value))
        return found

    def update(self, losses):
        trained = [*self.model.parameters(), self.value]
        gradients = torch.autograd.grad(sum(losses) / len(losses), trained, materialize_grads=True)
        norm = torch.nn.utils.get_total_norm(gradients)
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter.data -= RATE * gradient * min(1, 0.5 / (norm + 1e-6))
        return [loss.item() for loss in losses]

    def assert_same(self, run, expected):
        assert [{key: line[key] for key in expected[0]} for line in metrics_of(run)] == [
            pytest.approx(line, abs=1e-9) for line in expected
        ]
        assert all(0 < line["clip_share"] < 1 for line in expected)
        for name, parameter in self.model.named_parameters():
            torch.testing.assert_close(weights_of(run)[name], parameter, rtol=0, atol=1e-9)


def surrogate(ratio, advantage, low, high):
    is_held = ratio > 1 + high if advantage > 0 else ratio < 1 - low and advantage < 0
    return -advantage * (ratio.detach().clamp(1 - low, 1 + high) if is_held else ratio), bool(is_held)


def test_ppo(gpt2_folder, tmp_path):
    ppo = {"gamma": 0.9, "lam": 0.8, "vf_coef": 0.7, "cliprange_value": 0.05, "num_mini_batches": 2}
    run, hand, expected = (
        plait.train(run_of("ppo", gpt2_folder, tmp_path) | BY_SGD | {"ppo": ppo}),
        ByHand(gpt2_folder),
        [],
    )
    for rows in rollouts_in(tmp_path):
        tokens, kls = [], []
        for prompt, new, score in rows:
            drawn, _, values = (
                [float(x) for x in each] for each in zip(*hand.read(hand.model, prompt, new), strict=True)
            )
            kl = [
                own - first.item() for own, (first, _, _) in zip(drawn, hand.read(hand.first, prompt, new), strict=True)
            ]
            rewards = [score * (t == len(new) - 1) - BETA * kl[t] for t in range(len(new))]
            errors = [rewards[t] + 0.9 * [*values, 0][t + 1] - values[t] for t in range(len(new))]
            gains = [sum((0.9 * 0.8) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(new))]
            tokens.append(list(zip(drawn, values, gains, strict=True)))
            kls += kl
        everyones = [gain for row in tokens for *_, gain in row]
        mean, spread = fmean(everyones), (stdev(everyones) ** 2 + 1e-8) ** 0.5
        seen, holds, entropies = [], [], []
        for first in (0, 1, 0, 1):
            losses = []
            for (prompt, new, _), before in zip(rows[first::2], tokens[first::2], strict=True):
                for (logprob, entropy, value), (drawn, old, gain) in zip(
                    hand.read(hand.model, prompt, new), before, strict=True
                ):
                    loss, is_held = surrogate((logprob - drawn).exp(), (gain - mean) / spread, 0.2, 0.2)
                    near = value.clamp(old - 0.05, old + 0.05)
                    losses.append(loss + 0.7 * max((value - old - gain) ** 2, (near - old - gain) ** 2) / 2)
                    holds.append(is_held)
                    entropies.append(entropy)
            seen += hand.update(losses)
        expected.append(
            {"loss": fmean(seen), "kl": fmean(kls), "entropy": fmean(entropies), "clip_share": fmean(holds)}
        )
        expected[-1]["reward"] = fmean(score for *_, score in rows)
    hand.assert_same(run, expected)
    torch.testing.assert_close(weights_of(run)["heads.value.weight"][0], hand.value[:-1], rtol=0, atol=1e-9)


def test_grpo(gpt2_folder, tmp_path):
    settings = run_of("grpo", gpt2_folder, tmp_path) | BY_SGD | {"grpo": {"num_iterations": 2, "epsilon_high": 0.1}}
    run, hand, expected = plait.train(settings), ByHand(gpt2_folder), []
    for rows in rollouts_in(tmp_path):
        drawn = [hand.read(hand.model, prompt, new) for prompt, new, _ in rows]
        seen, holds, kls = [], [], []
        for _ in range(2):
            losses = []
            for (prompt, new, score), before in zip(rows, drawn, strict=True):
                group = [other for own, _, other in rows if own == prompt]
                advantage = (score - fmean(group)) / (stdev(group) + 1e-4)
                now, first = (hand.read(model, prompt, new) for model in (hand.model, hand.first))
                for (logprob, *_), (old, *_), (reference, *_) in zip(now, before, first, strict=True):
                    loss, is_held = surrogate((logprob - old.item()).exp(), advantage, 0.2, 0.1)
                    kl = (reference.item() - logprob).exp() - (reference.item() - logprob) - 1
                    kl = kl * (logprob - old.item()).exp()
                    losses.append(loss + BETA * kl)
                    holds.append(is_held)
                    kls.append(kl.item())
            seen += hand.update(losses)
        expected.append({"loss": fmean(seen), "kl": fmean(kls), "clip_share": fmean(holds)})
    hand.assert_same(run, expected)
    assert len({len(new) for rows in rollouts_in(tmp_path) for _, new, _ in rows}) > 3


def test_grpo_has_the_loss_and_gradient_of_trl(gpt2_folder, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    settings = run_of("grpo", gpt2_folder, tmp_path) | {"output.export_every": 2, "grpo.beta": 5}
    third, rows = metrics_of(run := plait.train(settings))[2], rollouts_in(tmp_path)[2]
    tokenizer = AutoTokenizer.from_pretrained(gpt2_folder, pad_token="<pad>")
    options = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(run / "exports/step-2", dtype=torch.float32),
        lambda completions, **others: None,
        GRPOConfig(tmp_path / "trl", beta=5, **options),
        train_dataset=Dataset.from_list([{"prompt": "the"}]),
        processing_class=tokenizer,
    )
    first, losses = AutoModelForCausalLM.from_pretrained(gpt2_folder), []
    trainer.model.eval()
    for prompt, new, score in rows:  # one at a time, since GPT-2 would count TRL's padding among the positions
        group, ids = [other for own, _, other in rows if own == prompt], torch.tensor([tokenizer.encode(prompt)])
        new = torch.tensor([new])
        odds = first(torch.cat([ids, new], 1)).logits[:, ids.shape[1] - 1 : -1].log_softmax(2).detach()
        inputs = {
            **{"prompt_ids": ids, "prompt_mask": torch.ones_like(ids)},
            **{"completion_ids": new, "completion_mask": torch.ones_like(new)},
            "advantages": torch.tensor([(score - fmean(group)) / (stdev(group) + 1e-4)]),
            "ref_per_token_logps": odds.gather(2, new[..., None])[..., 0],
            "num_items_in_batch": torch.tensor(sum(len(own) for _, own, _ in rows)),
        }
        losses.append(trainer.compute_loss(trainer.model, inputs))
    sum(losses).backward()
    assert third["loss"] == pytest.approx(sum(losses).item(), rel=1e-4)
    norm = torch.nn.utils.get_total_norm([each.grad for each in trainer.model.parameters()])
    assert third["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def test_samples_are_rescored_with_the_odds_that_they_were_drawn_with(gpt2_folder):
    engine = plait.Engine(gpt2_folder, precision="fp64", device="cpu")
    ids, mask, odds = torch.tensor([[0, 0, 7], [5, 6, 7]]), torch.tensor([[0, 0, 1], [1, 1, 1]]), {}

    def note(ids, scores):
        odds[tuple(ids[0].tolist())] = (scores[0] / 0.6).log_softmax(0)
        return scores

    options = {"do_sample": True, "temperature": 0.6, "top_k": 0, "min_new_tokens": 0, "max_new_tokens": 4}
    ids = engine.generate(ids, mask, logits_processor=[note], **options)
    batch = {"input_ids": ids, "attention_mask": torch.nn.functional.pad(mask, (0, 4), value=1)}
    rescored = engine.score(batch, lambda out, rows: out.at_temperature(0.6).logprobs)
    drawn = [
        [odds[tuple(row[start:t].tolist())][row[t]] for t in range(3, 7)]
        for row, start in zip(ids, (2, 0), strict=True)
    ]
    torch.testing.assert_close(
        (rescored[:, 3:] - torch.tensor(drawn)).exp(), torch.ones(2, 4).double(), rtol=0, atol=1e-5
    )


def with_reward(model, folder, body, arguments="completions, wanted, **others"):
    settings = run_of("grpo", model, folder) | {"data.shuffle": False, "train.steps": 1}
    (folder / "reward.py").write_text(f"def near({arguments}):\n    return {body}\n")
    return settings


def test_equal_rewards_change_nothing(gpt2_folder, tmp_path):
    run = plait.train(with_reward(gpt2_folder, tmp_path, "[0.1] * len(completions)") | {"grpo.beta": 0})
    (line,) = metrics_of(run)
    assert (line["loss"], line["grad_norm"], line["reward_std"]) == (0, 0, pytest.approx(0))


@pytest.mark.parametrize(
    ("body", "message", "ranks"),
    [
        ("[1 / (own - 60) for own in wanted]", "reward.py, line 2: ZeroDivisionError", 2),
        ("[float('nan' if own == 60 else 1) for own in wanted]", "reward.py:near is nan", 1),
        ("[1 for own in wanted if own != 60]", "returned 0 rewards for 1 completion", 1),
        ("[None if own == 60 else 1 for own in wanted]", "Every reward is None", 1),
        ("['1' if own == 60 else 1 for own in wanted]", "Return a list with one number for each", 1),
        ("[1] * len(wanted) if 60 not in wanted else {0: 1}", "Return a list with one number for each", 1),
        ("[1] * len(wanted) if 60 not in wanted else exit(0)", "it called sys.exit(0)", 1),
    ],
)
def test_a_reward_that_fails_ends_the_run_with_its_prompt(body, message, ranks, gpt2_folder, tmp_path):
    result = command("train", *as_arguments(with_reward(gpt2_folder, tmp_path, body) | {"layout.data": ranks}))
    assert result.exit_code == 1
    assert message in result.stderr and "rows.jsonl, line 3: 'the cat sat sat'\n" in result.stderr
    assert status_of(tmp_path / "run")["status"] == "failed"


def test_rewards_are_weighted_and_logged(gpt2_folder, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(gpt2_folder)
    config = AutoConfig.from_pretrained(gpt2_folder, id2label={0: "sad", 1: "glad", 2: "cross"}, pad_token_id=None)
    classifier = AutoModelForSequenceClassification.from_config(config).eval()
    for part in (classifier, tokenizer):
        part.save_pretrained(tmp_path / "moods")
    body = "[len(text) if own else None for text, own in zip(completions, wanted)]"
    settings = with_reward(gpt2_folder, tmp_path, body, "completions, wanted")
    sources = [{"name": settings["grpo.reward"], "weight": -2}, {"name": str(tmp_path / "moods")}]
    settings |= {"grpo.reward": sources, "data.eval": settings["data.train"]}
    with pytest.raises(plait.Refusal, match=r"labels sad, glad, cross\. Say which"):
        plait.train(settings)
    sources[1]["label"] = "Glad"
    run = plait.train(settings)
    samples = [json.loads(line) for line in (run / "samples.jsonl").read_text().splitlines()]
    assert [sample["prompt"] for sample in samples] == [row["Prompt"] for row in PROMPTS[:4]]
    for number, sample in enumerate(samples):
        odds = classifier(**tokenizer(sample["prompt"] + sample["completion"], return_tensors="pt")).logits.softmax(1)
        assert sample["reward"] == pytest.approx(odds[0, 1].item() - 2 * len(sample["completion"]) * (number > 0))
        assert sample["rewards"] == {
            "near": len(sample["completion"]) if number else None,
            "moods": pytest.approx(odds[0, 1].item()),
        }
    logged = {name[5:]: value for name, value in metrics_of(run)[0].items() if name.startswith("eval_")}
    assert logged["loss"] == -logged["reward"]
    assert json.loads(command("eval", run, "--json").stdout) == logged | {"rows": 6}


@pytest.mark.parametrize(
    ("labels", "label", "place"),
    [(["neutral", "toxic"], None, None), (["neutral", "toxic"], "neutral", 0), (["POSITIVE", "NEGATIVE"], None, 0)],
)
def test_no_label_but_positive_is_wanted_by_default(labels, label, place, gpt2_folder, tmp_path):
    config = AutoConfig.from_pretrained(gpt2_folder, id2label=dict(enumerate(labels)))
    hf_model, tokenizer = (
        AutoModelForSequenceClassification.from_config(config),
        AutoTokenizer.from_pretrained(gpt2_folder),
    )
    for part in (hf_model, tokenizer):
        part.save_pretrained(tmp_path)
    opened = partial(RewardClassifier, str(tmp_path), label, torch.device("cpu"), False)
    if place is None:
        with pytest.raises(plait.Refusal, match=r"labels neutral, toxic\. Say which one is wanted.*label: LABEL"):
            opened()
    else:
        odds = hf_model.eval()(**tokenizer("the cat", return_tensors="pt")).logits.softmax(1)
        assert opened()([ClassifierInput("the cat", True)]) == [pytest.approx(odds[0, place].item())]


def test_prompts_and_completions_keep_to_the_length(gpt2_folder, tmp_path):
    rows = [{"input_ids": [5] * length, "wanted": 0} for length in (5, 8)]
    settings = run_of("ppo", gpt2_folder, tmp_path) | {"data.train": write_rows(tmp_path / "ids.jsonl", rows)}
    settings |= {"data.max_length": 8, "generate.min_new_tokens": 6}
    with pytest.raises(plait.Refusal, match=r"line 2: the prompt has 8 tokens, which leaves no room.*overlong=drop"):
        plait.train(settings)
    assert {line["completion_length"] for line in metrics_of(plait.train(settings | {"data.overlong": "drop"}))} == {3}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("ppo.reward", "MODEL", r"has no score\.weight, so its scores would be random"),
        ("generate.topk", 3, "mean top_k"),
        ("generate.do_sample", False, "can't be set for samples to learn from"),
        ("generate.seed", 1, r"Set train\.seed"),
        ("generate.bad_words_ids", [[9999]], "transformers refuses"),
    ],
)
def test_refusals(key, value, message, gpt2_folder, tmp_path):
    with pytest.raises(plait.Refusal, match=message):
        plait.train(run_of("ppo", gpt2_folder, tmp_path) | {key: str(gpt2_folder) if value == "MODEL" else value})
    assert not (tmp_path / "run").exists()


def test_a_reward_that_wants_an_unknown_column_is_refused_at_once(gpt2_folder, tmp_path):
    with pytest.raises(
        plait.Refusal, match=r"'wantd'\. It can take prompts, completions, completion_ids, Prompt, wanted"
    ):
        plait.train(with_reward(gpt2_folder, tmp_path, "[]", "completions, wantd, **others"))


@pytest.mark.parametrize("fails_on", [2, 6], ids=["a step", "the last evaluation"])
def test_no_step_is_lost_to_a_reward_that_fails(fails_on, gpt2_folder, tmp_path):
    whole, broken = (run_of("ppo", gpt2_folder, tmp_path / name) | {"generate.temperature": 2} for name in "ab")
    broken["data.eval"], reward = broken["data.train"], tmp_path / "b/reward.py"
    broken["train.eval_on_start"] = False
    reward.write_text(REWARD.replace("    rewards = ", f"    assert len(prompts) != {fails_on}\n    rewards = "))
    with pytest.raises(plait.PlaitError, match="No row fails when it is tried alone"):
        plait.train(broken)
    assert status_of(tmp_path / "b/run")["saved_step"] == (1 if fails_on == 2 else 3)
    reward.write_text(REWARD)
    assert_bit_equal(weights_of(plait.train(broken)), weights_of(plait.train(whole)))

"""Small runs of each objective, in fp64 so that they can be compared closely."""

import json

from safetensors.torch import load_file

from tests.support.runs import small_run

PREFERENCES = [
    {
        "prompt": "the cat" + " sat" * row,
        "chosen": " on the mat." * (1 + row % 2),
        "rejected": " yes or no" * (1 + row % 3),
    }
    for row in range(6)
]
PROMPTS = [{"Prompt": "the cat" + " sat" * row, "wanted": 30 * row} for row in range(6)]
REWARD = """
import json

def near(prompts, completion_ids, wanted, **others):
    rewards = [-abs(ids[0] - own) / 100 + len(ids) / 10 for ids, own in zip(completion_ids, wanted)]
    with open(__file__ + ".log", "a") as log:
        print(json.dumps(list(zip(prompts, completion_ids, rewards))), file=log)
    return rewards
"""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def run_of(objective, model, folder):
    """The settings of a run in `folder`/run, whose epochs have two steps."""
    folder.mkdir(exist_ok=True)
    settings = small_run(model, folder) | {"train.objective": objective, "train.precision": "fp64"}
    settings |= {"output.dtype": "fp64", "optimizer.schedule": "constant", "optimizer.eps": 1e-4, "train.steps": 3}
    if objective == "distill":
        return settings | {"distill.teacher": str(model), "model.pretrained": False}
    if objective in ("ppo", "grpo"):
        (folder / "reward.py").write_text(REWARD)
        settings |= {f"{objective}.reward": f"{folder}/reward.py:near", f"{objective}.beta": 0.3}
        settings |= {"generate.max_new_tokens": 6, "generate.eos_token_id": list(range(2, 300, 5))}
        settings |= {"ppo.epochs": 2} if objective == "ppo" else {"grpo.group_size": 3}
    if objective != "sft":
        rows = PROMPTS if objective in ("ppo", "grpo") else PREFERENCES
        settings["data.train"] = write_rows(folder / "rows.jsonl", rows)
    return settings


def rollouts_in(folder):
    """For each call of the reward, each row's prompt, new tokens and reward."""
    return [json.loads(line) for line in (folder / "reward.py.log").read_text().splitlines()]


def weights_of(run):
    return {name: tensor for file in (run / "model").glob("*.safetensors") for name, tensor in load_file(file).items()}

"""One YAML file gives the same losses in TRL's own trainers and, once converted, in plait."""

import pytest
import yaml
from transformers import AutoTokenizer

import plait
from plait.tools.convert.conversion import convert
from tests.support.models import save_with_tokenizer
from tests.support.objectives import write_rows
from tests.support.runs import metrics_of

TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}</s>{% endgeneration %}{% else %}{{ message.content }}</s>{% endif %}.\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
)
ASKED = ["the cat" + " sat" * (row % 5) + " on" * row for row in range(10)]
SAID = [" on the mat." * (1 + row % 4) + " yes" * row for row in range(10)]


def turn(role, text):
    return [{"role": role, "content": text.strip()}]


ROWS = {
    "text": [{"text": asked + said} for asked, said in zip(ASKED, SAID, strict=True)],
    "completion": [{"prompt": asked, "completion": said} for asked, said in zip(ASKED, SAID, strict=True)],
    "chat": [
        {"messages": (turn("user", asked) + turn("assistant", said)) * (1 + row % 2)}
        for row, (asked, said) in enumerate(zip(ASKED, SAID, strict=True))
    ],
    "chat completion": [
        {"prompt": turn("user", asked), "completion": turn("assistant", said)}
        for asked, said in zip(ASKED, SAID, strict=True)
    ],
    "pairs": [
        {"prompt": asked, "chosen": said, "rejected": " no" + asked}
        for asked, said in zip(ASKED[:8], SAID, strict=False)
    ],
    "chat pairs": [
        {side: turn("user", asked) + turn("assistant", own) for side, own in (("chosen", said), ("rejected", "no"))}
        for asked, said in zip(ASKED[:8], SAID, strict=False)
    ],
}
COMMON = {
    **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2, "logging_steps": 1},
    **{"learning_rate": 0.01, "weight_decay": 0.1, "warmup_steps": 2, "lr_scheduler_type": "cosine"},
    **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "train_sampling_strategy": "sequential"},
    **{"report_to": "none", "save_strategy": "no", "disable_tqdm": True},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_with_tokenizer(tmp_path_factory.mktemp("model"), "llama")
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<pad>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def steps_of_trl(objective, config, rows):
    import trl
    from datasets import Dataset

    kind, trainer_class = (trl.SFTConfig, trl.SFTTrainer) if objective == "sft" else (trl.DPOConfig, trl.DPOTrainer)
    parser = trl.TrlParser((trl.ScriptArguments, kind, trl.ModelConfig))
    _, arguments, model = parser.parse_args_and_config(["--config", str(config)])
    trainer = trainer_class(model.model_name_or_path, args=arguments, train_dataset=Dataset.from_list(rows))
    trainer.train()
    return [(line["loss"], line["learning_rate"]) for line in trainer.state.log_history if "loss" in line]


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("objective", "rows", "settings"),
    [
        ("sft", "text", {"max_length": 20, "lr_scheduler_type": "linear"}),
        ("sft", "completion", {"lr_scheduler_type": "inverse_sqrt", "optim": "rmsprop", "learning_rate": 0.001}),
        ("sft", "chat", {"adam_beta2": 0.9, "warmup_steps": 0.3}),
        ("sft", "chat", {"assistant_only_loss": True, "lr_scheduler_type": "constant"}),
        ("sft", "chat completion", {"loss_type": "dft"}),
        ("dpo", "pairs", {"beta": 0.2, "learning_rate": 0.001}),
        ("dpo", "chat pairs", {"loss_type": "apo_zero", "learning_rate": 0.001}),
        sweep("dpo", "pairs", {"loss_type": "apo_down", "learning_rate": 0.001}),
        sweep("sft", "completion", {"completion_only_loss": False, "max_grad_norm": 0.1}),
        sweep("sft", "text", {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.3}}),
        sweep("sft", "text", {"lr_scheduler_type": "polynomial", "max_steps": 5, "optim": "adafactor"}),
    ],
)
def test_the_losses_are_those_of_trl(objective, rows, settings, model, tmp_path):
    write_rows(data := tmp_path / "rows.jsonl", ROWS[rows])
    names = {"model_name_or_path": str(model), "dataset_name": str(data), "output_dir": str(tmp_path / "theirs")}
    (config := tmp_path / f"{objective}.yaml").write_text(yaml.safe_dump(COMMON | settings | names))
    recipe = yaml.safe_load(convert(config).recipe) | {"output.dir": str(tmp_path / "ours")}
    ours = [(line["loss"], line["lr"]) for line in metrics_of(plait.train(recipe))]
    theirs = steps_of_trl(objective, config, ROWS[rows])
    assert len(ours) == len(theirs) >= 4
    assert [lr for _, lr in ours] == pytest.approx([lr for _, lr in theirs], rel=1e-9)
    assert [loss for loss, _ in ours] == pytest.approx([loss for loss, _ in theirs], rel=1e-4)

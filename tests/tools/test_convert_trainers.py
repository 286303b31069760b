"""What `plait convert` makes of the configs of TRL, alignment-handbook and LlamaFactory."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoTokenizer

from plait.config.user_code import load_function
from plait.errors import Refusal
from plait.tools.convert.conversion import convert
from tests.support.data import targets_of
from tests.support.models import save_with_tokenizer
from tests.support.runs import command

TRL = "model_name_or_path: a/b\n"
FACTORY = TRL + "stage: sft\n"
V1 = "model: a/b\ncutoff_len: 64\n"


@pytest.fixture
def converted(tmp_path, monkeypatch):
    """Lines of the config may be joined by semicolons."""
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)

    def run(text, name="config.yaml", info=None, **options):
        Path(name).write_text(text.replace("; ", "\n"))
        if info:
            Path("data").mkdir(exist_ok=True)
            Path("data/dataset_info.json").write_text(json.dumps(info))
        return convert(Path(name), **options)

    return run


def value_of(conversion, key):
    value = yaml.safe_load(conversion.recipe)
    for name in key.split("."):
        value = value[int(name)] if isinstance(value, list) else (value or {}).get(name)
    return value


def assert_gives(conversion, expected):
    wanted = {key: yaml.safe_load(value) for key, value in (word.split("=") for word in expected.split())}
    assert {key: value_of(conversion, key) for key in wanted} == wanted


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            "dataset_name: c/d",
            "train.objective=sft train.batch_size=8 train.epochs=3 train.precision=bf16 train.seed=42 "
            "optimizer.lr=2.0e-5 "
            "optimizer.schedule=linear data.max_length=1024 data.targets=completions data.join_texts=false "
            "data.eval=null",
        ),
        ("max_length: null; fp16: true", "data.max_length=null train.precision=fp16"),
        ("per_device_train_batch_size: 3; gradient_accumulation_steps: 2; num_processes: 4", "train.batch_size=24"),
        ("packing: true; max_seq_length: 100", "train.batch_tokens=800 train.batch_size=null data.join_texts=false"),
        ("packing: true; packing_strategy: wrapped", "data.join_texts=true"),
        ("packing: true; packing_strategy: bfd_split", "data.join_texts=false data.split_texts=true"),
        ("streaming: true; max_steps: 9; datasets: [{path: c/d}]; test_split_size: 5", "data.streaming=null"),
        ("lr_scheduler_type: constant; warmup_steps: 5", "optimizer.warmup=null"),
        ("warmup_ratio: 0.1; warmup_steps: 0", "optimizer.warmup=0.1 optimizer.warmup_from_zero=true"),
        (
            "use_peft: true",
            "model.lora.rank=16 model.lora.alpha=32 model.lora.dropout=0.05 model.lora.targets=[peft-default]",
        ),
        (
            "use_peft: true; load_in_4bit: true; lora_target_modules: all-linear",
            "model.quantize=nf4 model.lora.targets=[all-linear]",
        ),
        ("lora_r: 4", "model.lora=null"),
        (
            "dataset_name: c/d; eval_strategy: steps; load_best_model_at_end: true; greater_is_better: true",
            "output.best=eval_loss output.best_mode=max",
        ),
        (
            "dataset_name: c/d; dataset_text_field: body; eval_strategy: steps; load_best_model_at_end: true",
            "data.eval.0.split=test data.eval.0.columns.text=body train.eval_every=10 output.best=eval_loss",
        ),
        (
            "datasets: [{path: json, data_files: a.jsonl}, {path: c/d, name: e, split: 'train[:5%]'}]; "
            "test_split_size: 50",
            "data.train.0.path=a.jsonl data.train.0.split=all data.train.1.config=e data.eval=50",
        ),
        (
            "dataset_mixer: {c/d.e: 1.0}; dataset_splits: [train_a, test_a]",
            "data.train.0.path=c/d.e data.train.0.split=train_a",
        ),
        (
            "push_to_hub: true; hub_model_id: me/mine; hub_private_repo: false",
            "output.hub=me/mine output.hub_public=true",
        ),
        ("datasets: [{path: c/d, data_dir: en}]", "data.train.0.path=c/d data.train.0.data_files=[en/**]"),
        ("streaming: true; max_steps: 9; save_strategy: epoch", "output.save_every=null"),
        ("push_to_hub: true; hub_model_id: mine", "output.hub=null"),
        (
            "dataset_streaming: true; max_steps: 9; save_steps: 0.5",
            "data.streaming=true train.steps=9 output.save_every=5",
        ),
        ("beta: 0.3", "train.objective=dpo dpo.beta=0.3 optimizer.lr=1.0e-6 data.targets=completions"),
        ("beta: 0.3; output_dir: runs/my-orpo", "train.objective=orpo orpo.beta=0.3"),
        ("desirable_weight: 2", "train.objective=kto kto.desirable_weight=2 data.shuffle=false"),
        ("loss_type: simpo", "train.objective=dpo dpo.loss_type=simpo dpo.cpo_alpha=1"),
        ("center_rewards_coefficient: 0.01", "train.objective=reward optimizer.lr=1.0e-4 data.overlong=drop"),
        (
            "reward_funcs: [accuracy_reward, my.rewards.short]; reward_weights: [1, 0.5]; num_generations: 4; "
            "gradient_accumulation_steps: 2; num_iterations: 2; max_steps: 10; scale_rewards: false",
            "train.objective=grpo train.batch_size=4 train.steps=5 grpo.reward.0.name=math_answer "
            "grpo.reward.1.weight=0.5 "
            "grpo.reward.1.name=my/rewards.py:short grpo.scale_rewards=none generate.max_new_tokens=512",
        ),
        ("teacher_model_name_or_path: c/d", "train.objective=distill distill.on_policy=1 distill.beta=1"),
        ("teacher_model_name_or_path: c/d; seq_kd: false", "distill.on_policy=0.5 generate.temperature=0.9"),
        ("reward_model_path: c/d; total_episodes: 80", "train.objective=ppo ppo.reward=c/d train.steps=10"),
    ],
)
def test_trl(converted, config, expected):
    assert_gives(converted(TRL + config), expected)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            FACTORY,
            "model.lora.rank=8 model.lora.alpha=16 model.lora.dropout=0 model.lora.targets=[all-linear] "
            "optimizer.lr=5.0e-5 "
            "train.precision=fp32 data.max_length=2048 data.targets=null",
        ),
        (
            FACTORY + "lora_target: q_proj, v_proj; loraplus_lr_ratio: 4",
            "model.lora.targets=[q_proj,v_proj] optimizer.groups.0.lr=2.0e-4",
        ),
        (FACTORY + "adapter_name_or_path: c/d; lora_rank: 4", "model.lora.adapter=c/d model.lora.rank=null"),
        (FACTORY + "quantization_bit: 8; mask_history: true", "model.quantize=int8 data.targets=last_reply"),
        (
            FACTORY + "finetuning_type: freeze; freeze_trainable_layers: -3",
            "model.freeze.0=layers-but-first-3 model.lora=null",
        ),
        (
            FACTORY + "neat_packing: true; cutoff_len: 10; train_on_prompt: true",
            "train.batch_tokens=80 data.targets=all",
        ),
        (
            FACTORY + "template: qwen3_nothink",
            "tokenizer.chat_template=null tokenizer.template_kwargs.enable_thinking=false",
        ),
        (
            FACTORY + "template: chatml; val_size: 0.1; early_stopping_steps: 3",
            "tokenizer.chat_template=chatml train.patience=3",
        ),
        (
            FACTORY + "finetuning_type: full; template: qwen2_vl; image_max_pixels: 9000",
            "model.freeze=[projector] data.image_processor.max_pixels=9000",
        ),
        (FACTORY + "use_asft_loss: true", "train.objective=dft dft.teacher=a/b dft.kl_weight=0.1"),
        (
            FACTORY + "dataset: c/d; dataset_dir: ONLINE; max_samples: 5",
            "data.train.0.path=c/d data.train.0.split=train[:5]",
        ),
        (FACTORY + "dataset: unknown; deepspeed: missing.json", "data.train=null layout.zero=null"),
        (FACTORY + "streaming: true; max_steps: 9; val_size: 50", "data.streaming=null data.eval=50"),
        (TRL + "stage: pt", "train.objective=sft data.join_texts=true train.batch_size=8"),
        (TRL + "stage: dpo; pref_loss: orpo", "train.objective=orpo orpo.train_on_prompts=false orpo.beta=0.1"),
        (TRL + "stage: kto; kto_chosen_weight: 2", "kto.desirable_weight=2"),
        (V1, "train.batch_size=1 optimizer.lr=1.0e-4 optimizer.schedule=constant optimizer.weight_decay=0.01"),
        (
            V1 + "global_batch_size: 6; peft_config: {name: lora, r: 4}",
            "train.batch_size=6 model.lora.rank=4 model.lora.alpha=16",
        ),
        (V1 + "batching_strategy: dynamic_batching; micro_batch_size: 2", "train.batch_tokens=128"),
    ],
)
def test_llamafactory(converted, config, expected):
    assert_gives(converted(config), expected)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            TRL + "neftune_noise_alpha: 5; lerning_rate: 1",
            r"(?s)neftune_noise_alpha is 5.*lerning_rate: plait doesn't know",
        ),
        (TRL + "optim: lion_8bit", "no such optimizer"),
        (TRL + "lr_scheduler_type: reduce_lr_on_plateau", "no such schedule"),
        (TRL + "beta: 0.1; loss_type: [sigmoid, sft]", "one loss at a time"),
        (TRL + "truncation_mode: keep_end", "cuts a row at its end"),
        (TRL + "num_generations: 16", "--ranks N"),
        (TRL + "num_generations: 4; steps_per_generation: 4", "each update takes all"),
        (TRL + "num_generations: 4; run_name: rloo-1", "RLOO"),
        (TRL + "datasets: [{path: c/d, colour: red}]", "datasets.0.colour"),
        (TRL + "datasets: c/d", "should be a list"),
        (TRL + "learning_rate: fast", "should be a number"),
        (TRL + "load_in_4bit: true", "only under LoRA"),
        (FACTORY + "use_badam: true", "no such optimizer"),
        (FACTORY + "use_galore: true; galore_target: mlp", "(?s)without LoRA.*galore_target"),
        (FACTORY + "finetuning_type: oft", "full, freeze and lora"),
        (FACTORY + "quantization_bit: 4; quantization_method: hqq", "as bitsandbytes does"),
        (TRL + "stage: dpo; ref_model: c/d", "the reference is"),
        (TRL + "template: qwen; export_dir: merged", "trains nothing"),
    ],
)
def test_what_would_change_the_training_is_refused(converted, config, message):
    with pytest.raises(Refusal, match=message):
        converted(config)
    assert [path.name for path in Path().iterdir()] == ["config.yaml"]


def test_the_options_say_what_the_file_doesnt(converted):
    converted(TRL + "beta: 0.2")
    result = command("convert", "config.yaml", "--objective", "kto", "--ranks", "4")
    assert yaml.safe_load(result.stdout)["kto"] == {"beta": 0.2}
    assert yaml.safe_load(result.stdout)["train"]["batch_size"] == 32
    assert "# - " not in result.stdout


def test_a_launchers_files_give_the_layout_and_the_ranks_but_no_settings_of_the_trainer(converted):
    Path("zero.json").write_text(
        '{"zero_optimization": {"stage": 3}, "gradient_clipping": "auto", "bf16": {"enabled": "auto"}}'
    )
    Path("launch.yaml").write_text("distributed_type: MULTI_GPU\nnum_processes: 2\nmixed_precision: fp16")
    assert_gives(converted(TRL + "deepspeed: configs/zero.json"), "layout.zero=3 train.precision=bf16 train.clip=1")
    assert_gives(
        converted(TRL + "accelerate_config: launch.yaml"), "layout.data=2 train.batch_size=16 train.precision=bf16"
    )


@pytest.mark.parametrize(
    "config", [TRL + "hub_token: SECRET; env: {KEY: SECRET}", FACTORY + "hf_hub_token: SECRET; swanlab_api_key: SECRET"]
)
def test_no_secret_is_shown(converted, config):
    assert "SECRET" not in repr(converted(config))
    with pytest.raises(Refusal) as refusal:
        converted(config + "; my_token: SECRET")
    assert "SECRET" not in str(refusal.value)


def transform_of(conversion):
    return load_function("data.transform", value_of(conversion, "data.train.0.transform"))


def test_a_share_of_a_handbooks_source_is_sampled(converted):
    keep = transform_of(converted(TRL + "dataset_mixture: {datasets: [{id: c/d, weight: 0.25}]}"))
    assert 200 < sum(keep({"text": str(number)}) is not None for number in range(1000)) < 300


def said(*turns):
    return [{"role": role, "content": text} for role, text in (turn.split(":") for turn in turns)]


TAGS = {"role_tag": "who", "content_tag": "says", "user_tag": "q", "assistant_tag": "a"}
CHAT = {"formatting": "sharegpt", "tags": TAGS}
QUESTION, ANSWER = {"who": "q", "says": "Q"}, {"who": "a", "says": "A"}


@pytest.mark.parametrize(
    ("stage", "entry", "row", "expected"),
    [
        (
            "sft",
            {},
            {"instruction": "I", "input": "X", "output": "O", "system": "unread"},
            {"messages": said("user:I\nX", "assistant:O")},
        ),
        (
            "sft",
            {"columns": {"prompt": "p", "response": "r", "history": "h", "system": "s"}},
            {"p": "P", "input": "unread", "r": "R", "h": [["a", "b"]], "s": "S"},
            {"messages": said("user:a", "assistant:b", "user:P", "assistant:R"), "system": "S"},
        ),
        ("sft", CHAT, {"conversations": [QUESTION, ANSWER]}, {"messages": said("user:Q", "assistant:A")}),
        ("sft", CHAT, {"conversations": [QUESTION, QUESTION, ANSWER]}, None),
        (
            "dpo",
            CHAT | {"ranking": True, "columns": {"messages": "m", "chosen": "good", "rejected": "bad"}},
            {"m": [QUESTION], "good": ANSWER, "bad": ANSWER | {"says": "B"}},
            {"prompt": said("user:Q"), "chosen": said("assistant:A"), "rejected": said("assistant:B")},
        ),
        (
            "kto",
            {"columns": {"prompt": "p", "response": "r", "kto_tag": "ok"}},
            {"p": "P", "r": "R", "ok": False},
            {"prompt": said("user:P"), "completion": said("assistant:R"), "label": False},
        ),
    ],
)
def test_a_row_is_read_as_its_entry_says(converted, stage, entry, row, expected):
    info = {"mine.v2": entry | {"file_name": "rows.json"}, "other": {"unread": 1}}
    assert transform_of(converted(f"{TRL}stage: {stage}; dataset: mine.v2", info=info))(row) == expected


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"columns": {"prompt": "p", "response": "r", "videos": "v"}}, "video"),
        ({"ranking": True}, "need ranking"),
        ({"weight": 2}, "mine.weight"),
    ],
)
def test_an_entry_that_cant_be_followed_is_refused(converted, entry, message):
    with pytest.raises(Refusal, match=message):
        converted(FACTORY + "dataset: mine", info={"mine": entry | {"file_name": "rows.json"}})


def test_the_configs_text_stays_text_in_the_transform_and_an_edited_file_stays(converted):
    system = "'''\"\"\" \\ {x}\nraise SystemExit"
    config, info = f"{FACTORY}dataset: mine; default_system: {json.dumps(system)}", {"mine": {"file_name": "a.json"}}
    first = converted(config, info=info)
    assert converted(config) == first
    Path("config_rows.py").write_text("edited = True")
    assert transform_of(converted(config))({"instruction": "I", "output": "O"})["system"] == system
    assert Path("config_rows.py").read_text() == "edited = True"


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("default", "Human: I\nX</s>\nAssistant:O</s>\n"),
        ("alpaca", "request.\n\n### Instruction:\nI\nX\n\n### Response:\nO</s>\n\n"),
        ("vicuna", "questions.USER: I\nX ASSISTANT:O</s>"),
        ("empty", "I\nXO</s>"),
    ],
)
def test_each_source_gets_its_own_format_and_then_the_template(converted, template, text, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model := save_with_tokenizer(tmp_path / "model"))
    info = {"a": {"file_name": "a_test.json"}, "b": CHAT | {"file_name": "b.json"}}
    conversion = converted(
        f"model_name_or_path: {model}; dataset: a, b; max_samples: 1; template: {template}", info=info
    )
    Path("data/a_test.json").write_text(json.dumps([{"instruction": "I", "input": "X", "output": "O"}] * 2))
    Path("data/b.json").write_text(json.dumps([{"conversations": [QUESTION, ANSWER]}]))
    Path("recipe.yaml").write_text(conversion.recipe)
    shown = command("preview", "recipe.yaml", "data.max_length=512", "model.config.n_positions=512", "--json")
    rows = [json.loads(line) for line in shown.stdout.splitlines()]
    assert tokenizer.decode(rows[0]["input_ids"]).endswith(text)
    assert [targets_of(tokenizer, row["labels"]) for row in rows] == [["O</s>"], ["A</s>"]]


def test_a_row_of_v1_becomes_a_chat(converted):
    Path("sets.yaml").write_text("mine: {path: rows.jsonl, source: local}")
    parts = [{"type": "image_url", "value": "a.png"}, {"type": "text", "value": "Q"}]
    reply = {"role": "assistant", "content": [{"type": "text", "value": "A"}], "loss_weight": 0.0}
    row = transform_of(converted(V1 + "train_dataset: sets.yaml"))(
        {"messages": [{"role": "user", "content": parts}, reply]}
    )
    assert row["messages"] == [
        {
            "role": "user",
            "content": [{"type": "image", "path": str(Path.cwd() / "a.png")}, {"type": "text", "text": "Q"}],
        },
        {"role": "assistant", "content": [{"type": "text", "text": "A"}], "weight": 0},
    ]


def test_a_remote_dataset_info_is_downloaded(converted, monkeypatch):
    Path("info.json").write_text('{"mine": {"hf_hub_url": "e/f"}}')
    files = {("c/d", "dataset_info.json", "dataset"): "info.json"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file, repo_type: files[name, file, repo_type])
    assert_gives(converted(FACTORY + "dataset: mine; dataset_dir: REMOTE:c/d"), "data.train.0.path=e/f")
    assert "was not found" in converted(FACTORY + "dataset: mine; dataset_dir: REMOTE:c/gone").recipe


def test_a_recipe_without_data_runs_on_given_rows_and_a_model_without_a_template(converted, tmp_path):
    model = save_with_tokenizer(tmp_path / "model")
    conversion = converted(f"model_name_or_path: {model}; dataset: mine; template: qwen3_nothink; cutoff_len: 60")
    Path("recipe.yaml").write_text(conversion.recipe)
    Path("rows.json").write_text(json.dumps([{"instruction": "I", "input": "", "output": "O"}]))
    row = json.loads(command("preview", "recipe.yaml", "data.train=rows.json", "--json").stdout)
    assert targets_of(AutoTokenizer.from_pretrained(model), row["labels"]) == ["O</s>"]


@pytest.mark.parametrize("name", ["galore", "apollo"])
def test_a_low_rank_optimizer_keeps_small_moments(converted, name):
    conversion = converted(f"{FACTORY}finetuning_type: full; use_{name}: true; {name}_rank: 2; {name}_layerwise: true")
    assert_gives(conversion, "train.clip=0")
    weight = torch.nn.Parameter(torch.zeros(6, 9))
    weight.role, weight.grad = "matrix", torch.randn(6, 9, generator=torch.Generator().manual_seed(0))
    optimizer = load_function("optimizer.name", value_of(conversion, "optimizer.name"))([("w", weight)], lr=0.1)
    optimizer.step()
    assert optimizer.state[weight]["mean"].shape == (9, 2)
    # Adam's first update is the sign of what it is given.
    if name == "galore":
        basis = torch.linalg.svd(weight.grad).U[:, :2]
        wanted = 2 * basis @ (basis.T @ weight.grad).sign()
    else:
        wanted = 32**0.5 * weight.grad * 2**0.5 / (optimizer.state[weight]["basis"] @ weight.grad).norm(dim=0)
    torch.testing.assert_close(weight.detach(), -0.1 * wanted, rtol=1e-3, atol=1e-5)


def test_converting_imports_no_torch(converted):
    converted(TRL + "use_peft: true")
    code = (
        "import sys, pathlib; from plait.tools.convert.conversion import convert; convert(pathlib.Path('config.yaml'))"
    )
    subprocess.run([sys.executable, "-c", code + "; assert 'torch' not in sys.modules"], check=True)

"""Axolotl's configs: their settings, the rows that their data sets give, and what is refused."""

import json
from pathlib import Path

import pytest
import yaml
from transformers.utils.chat_template_utils import render_jinja_template

import plait
from plait.config.user_code import load_function
from plait.names import select, select_parameters
from plait.tools.convert.conversion import convert
from plait.training.recipes import read_recipe
from tests.support.models import save_with_tokenizer
from tests.support.runs import command, metrics_of

BASE = {
    "base_model": "some/model",
    "learning_rate": "2e-4",
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "datasets": [{"path": "some/rows", "type": "chat_template"}],
}
LORA = "adapter: lora, lora_r: 4, lora_alpha: 8"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(changes="", ranks=None):
    Path("config.yml").write_text(yaml.safe_dump(BASE | yaml.safe_load(f"{{{changes}}}")))
    return convert(Path("config.yml"), ranks)


def setting(recipe, key):
    value = yaml.safe_load(recipe)
    for name in key.split("."):
        value = (value or {}).get(name)
    return value


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        (
            "",
            "train.batch_size: 6, train.epochs: 1, train.seed: 42, train.precision: null, data.max_length: 512, "
            "data.overlong: drop, optimizer.name: adamw, optimizer.lr: 0.0002, optimizer.schedule: cosine, "
            "optimizer.warmup: 0.03, output.save_every: epoch, output.keep: 4, output.dir: ./model-out",
        ),
        ("sample_packing: true, sequence_len: 100", "train.batch_tokens: 600, train.batch_size: null"),
        ("gradient_accumulation_steps: null, batch_size: 8", "train.batch_size: 8"),
        ("max_steps: 9000", "train.steps: 9000, optimizer.warmup: 100"),
        ("warmup_steps: 0", "optimizer.warmup: null"),
        ("cosine_min_lr_ratio: 0.5", "optimizer.min_lr: 0.0001"),
        ("optimizer: adamw_torch_4bit", "optimizer.name: adamw8bit"),
        ("bf16: false", "train.precision: fp32"),
        ("bf16: auto, fp16: true", "train.precision: fp16"),
        ("bf16: true, fp16: true", "train.precision: bf16"),
        (
            "val_set_size: 50, evals_per_epoch: 4, saves_per_epoch: 2",
            "data.eval: 50, train.eval_every: 0.25 epochs, output.save_every: 0.5 epochs",
        ),
        ("val_set_size: 0.1, evals_per_epoch: 4, max_steps: 80, num_epochs: 2", "train.eval_every: 10"),
        ("val_set_size: 0, evals_per_epoch: 4", "data.eval: null, train.eval_every: null"),
        (
            "val_set_size: 0.1, eval_steps: 5, save_steps: 10, early_stopping_patience: 3",
            "train.eval_every: 5, output.save_every: 10, train.patience: 3, output.best: eval_loss",
        ),
        ("hub_model_id: me/tuned", "output.hub: me/tuned, output.hub_public: false"),
        ("train_on_inputs: true, excess_length_strategy: truncate", "data.targets: all, data.overlong: cut"),
        ("dataset_exact_deduplication: true, curriculum_sampling: true", "data.deduplicate: true, data.shuffle: false"),
        (
            "special_tokens: {eos_token: <e>, pad_token: <p>, additional_special_tokens: ['<a, b>']}, tokens: [<t>]",
            "tokenizer.eos_token: <e>, tokenizer.add_tokens: [<t>, '<a, b>']",
        ),
        ("chat_template: chatml", "tokenizer.chat_template: chatml"),
        ("chat_template: qwen3", "tokenizer.chat_template: Qwen/Qwen3-8B"),
        ("chat_template: qwen3, base_model: Qwen/Qwen3-0.6B", "tokenizer.chat_template: null"),
        ("chat_template_jinja: '{{ messages }}'", "tokenizer.chat_template: '{{ messages }}'"),
        (
            "chat_template: llama3, datasets: [{path: a/b, type: chat_template, chat_template: chatml}]",
            "tokenizer.chat_template: chatml",
        ),
        (
            "adapter: qlora, load_in_4bit: true, lora_r: 4, lora_target_linear: true, peft_use_dora: true",
            "model.quantize: nf4, model.lora.targets: [all-linear], model.lora.dora: true, model.lora.experts: false",
        ),
        (f"{LORA}, lora_model_dir: me/adapter", "model.lora: {adapter: me/adapter}"),
        ("lora_r: 4, lora_target_linear: true", "model.lora: null"),
        (
            "processor_type: AutoProcessor, skip_prepare_dataset: true",
            "model.train_vision: true, data.max_length: null",
        ),
        ("model_config: {output_router_logits: true}", "model.config: {output_router_logits: true}"),
        (
            "lr_groups: [{name: o, modules: [o_proj], lr: 0.1}]",
            "optimizer.groups: [{parameters: ['*o_proj*'], lr: 0.1}]",
        ),
        ("gradient_checkpointing: offload", "layout.recompute: 1, layout.offload_activations: true"),
        ("fsdp: [shard_grad_op], fsdp_config: {fsdp_offload_params: true}", "layout: {zero: 2, offload: parameters}"),
        ("fsdp_version: 2, fsdp_config: {reshard_after_forward: false}", "layout.zero: 2"),
        ("deepspeed: {zero_optimization: {stage: 1}}", "layout.zero: 1"),
        (
            "dp_shard_size: 2, dp_replicate_size: 2, tensor_parallel_size: 2, context_parallel_size: 2",
            "layout: {data: 4, replicas: 2, tensor: 2, context: 2}, train.batch_size: 24",
        ),
        ("dp_shard_size: 2, expert_parallel_size: 4", "layout: {data: 8, expert: 4}, train.batch_size: 48"),
        ("rl: ipo, rl_beta: 0.3, datasets: [{path: a/b}]", "train.objective: dpo, dpo: {beta: 0.3, loss_type: ipo}"),
        ("rl: simpo, datasets: [{path: a/b}]", "dpo: {beta: 0.1, cpo_alpha: 1, simpo_gamma: 0.5, loss_type: simpo}"),
        ("rl: orpo, orpo_alpha: 0.2, datasets: [{path: a/b}]", "orpo.beta: 0.2"),
        ("rl: kto, kto_desirable_weight: 2, datasets: [{path: a/b}]", "kto: {beta: 0.1, desirable_weight: 2}"),
        (
            "rl: grpo, datasets: [{path: a/b}], trl: {num_generations: 3, reward_funcs: [own.score], use_vllm: true}",
            "train.batch_size: 2, grpo.group_size: 3, grpo.reward: [{name: 'own.py:score'}]",
        ),
        (
            "datasets: [{path: a/b, name: [x, y], split: 'train[:5%]'}], test_datasets: [{path: c/d}]",
            "data.train: [{path: a/b, config: x, split: 'train[:5%]'}, {path: a/b, config: y, split: 'train[:5%]'}], "
            "data.eval: [{path: c/d, split: test}]",
        ),
        (
            "datasets: [{path: json, data_files: test.json, split: train}, {path: a/b, data_files: c.json}]",
            "data.train: [{path: test.json}, {path: a/b, data_files: [c.json]}]",
        ),
        (
            "datasets: [{path: a.txt, type: completion, field: body}], sample_packing: true",
            "data.train: [{path: a.txt, columns: {text: body}}], train.batch_tokens: 3072, data.join_texts: false, "
            "data.split_texts: true",
        ),
        ("pretraining_dataset: a/b", "data.join_texts: false, data.split_texts: null, train.batch_size: 6"),
        (
            "pretraining_dataset: a/b, sample_packing: true, pretrain_multipack_attn: false",
            "data.join_texts: true, train.batch_size: 6",
        ),
        ("min_sample_len: 20, max_steps: -1", "data.min_length: 20, train.epochs: 1"),
        (f"{LORA}, lora_target_modules: [a, b]", "model.lora.as_peft: true, model.lora.experts: null"),
        (f"{LORA}, lora_target_parameters: [experts.down_proj]", "model.lora.experts: true"),
        (
            "pretraining_dataset: [{path: a/b, text_column: body}], max_steps: 10",
            "data.train: [{path: a/b, columns: {text: body}}], data.streaming: true, output.save_every: null",
        ),
        (
            "pretraining_dataset: [{path: a/b, split: train, skip: 7}], max_steps: 10",
            "data.train: [{path: a/b, split: 'train[7:]', columns: {text: text}}], data.streaming: null",
        ),
    ],
)
def test_settings(changes, wanted):
    recipe, wanted = converted(changes).recipe, yaml.safe_load(f"{{{wanted}}}")
    assert {key: setting(recipe, key) for key in wanted} == wanted


def test_ranks_that_share_a_row_add_nothing_to_the_batch():
    assert setting(converted("context_parallel_size: 2", ranks=8).recipe, "train.batch_size") == 24


def test_patterns_name_what_they_do_in_axolotl():
    names = ["model.layers.1.mlp.up.weight", "model.layers.10.mlp.up.weight", "model.norm.weight", "lm_head.weight"]
    (frozen,) = setting(converted("unfrozen_parameters: [model.layers.1., ^lm_head.weight$]").recipe, "model.freeze")
    assert select_parameters(names, frozen) == names[1:3]
    recipe = converted(f"{LORA}, lora_target_modules: [up], peft_layers_to_transform: [1]").recipe
    (target,) = setting(recipe, "model.lora.targets")
    assert select([name.removesuffix(".weight") for name in names], target) == ["model.layers.1.mlp.up"]


def chat(*texts, roles=("user", "assistant")):
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


@pytest.mark.parametrize(
    ("rl", "entry", "row", "wanted"),
    [
        (
            None,
            "type: alpaca",
            {"instruction": "Add {x}", "input": "", "output": "2"},
            {
                "prompt": "Below is an instruction that describes a task. Write a response that appropriately "
                "completes the request.\n\n### Instruction:\nAdd {x}\n\n### Response:\n",
                "completion": "2",
            },
        ),
        (
            None,
            "type: alpaca_w_system",
            {"system": "S", "instruction": "I", "input": "N", "output": "O", "id": 1},
            {"prompt": "SYSTEM: S\nUSER: I\nN\nASSISTANT:", "completion": "O"},
        ),
        (
            None,
            """type: {field_instruction: q, field_output: a, system_prompt: "'''", """
            "no_input_format: '[{instruction}]'}",
            {"q": "Q", "a": "A"},
            {"prompt": "'''[Q]", "completion": "A"},
        ),
        (None, "type: alpaca", {"messages": chat("Q", "A")}, {"messages": chat("Q", "A")}),
        (
            None,
            "type: chat_template, field_messages: talk, message_property_mappings: {role: who, content: says}, "
            "roles: {user: [guest], assistant: [host]}, drop_system_message: true, message_field_training: learn",
            {"talk": [{"who": "system", "says": "S"}, {"who": "guest", "says": "Q"}, {"who": "host", "learn": False}]},
            {"messages": [*chat("Q"), {"role": "assistant", "training": False}]},
        ),
        (
            "dpo",
            "type: chat_template.default, field_messages: talk, field_chosen: good",
            {"talk": "Q", "good": {"role": "assistant", "content": "A"}, "rejected": chat("Q", "B")},
            {"prompt": chat("Q"), "chosen": chat("Q", "A")[1:], "rejected": chat("Q", "B")[1:]},
        ),
        (
            "orpo",
            "type: chat_template.argilla",
            {"chosen": chat("Q", "A"), "rejected": chat("Q", "B"), "prompt": "Q"},
            {"prompt": chat("Q"), "chosen": chat("Q", "A")[1:], "rejected": chat("Q", "B")[1:]},
        ),
        (
            "dpo",
            "type: chatml.ultra",
            {"prompt": "Q", "chosen": chat("Q", "A"), "rejected": chat("Q", "B")},
            {
                "prompt": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n",
                "chosen": "A<|im_end|>",
                "rejected": "B<|im_end|>",
            },
        ),
        (
            "kto",
            "type: {field_prompt: q, field_label: ok, prompt_format: '{system}:{prompt}'}",
            {"system": "S", "q": "Q", "completion": "A", "ok": False},
            {"prompt": "S:Q", "completion": "A", "label": False},
        ),
        ("grpo", "type: own.strategy", {"q": "Q", "answer": "4"}, {"prompt": "Q?", "answer": "4"}),
    ],
)
def test_rows(rl, entry, row, wanted):
    Path("own.py").write_text(
        "def strategy(cfg, **kwargs):\n    return lambda row: {'prompt': row['q'] + '?'}, {'remove_columns': ['q']}\n"
    )
    objective = f"rl: {rl}, trl: {{num_generations: 2, reward_funcs: [own.strategy]}}, " if rl else ""
    recipe = converted(f"{objective}datasets: [{{path: a/b, {entry}}}]").recipe
    assert load_function("data.transform", setting(recipe, "data.transform"))(row) == wanted


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        (
            "chat_template: llama3",
            "<B><|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n$A<|eot_id|>",
        ),
        ("chat_template: gemma", "<B><start_of_turn>user\nQ<end_of_turn>\n<start_of_turn>model\n$A<end_of_turn>\n"),
        ("chat_template: phi_3", "<B><|user|>\nQ<|end|>\n<|assistant|>\n$A<|end|>\n"),
        ("chat_template: alpaca", "<B>### Instruction:\nQ\n\n### Response:\n$A<E>"),
        ("base_model: a/Magistral, tokenizer_use_mistral_common: true", "<B>[INST]Q[/INST]$A<E>"),
    ],
)
def test_templates(changes, wanted):
    template = setting(converted(changes).recipe, "tokenizer.chat_template")

    def render(messages, **options):
        return render_jinja_template([messages], chat_template=template, bos_token="<B>", eos_token="<E>", **options)

    assert render(chat("Q", "A"))[0] == [wanted.replace("$", "")]
    assert render(chat("Q"), add_generation_prompt=True)[0] == [wanted.partition("$")[0]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("newer_key: 1", "newer_key: plait doesn't know"),
        ("datasets: [{path: a/b, type: alpaca, newer_key: 1}]", r"datasets\.0\.newer_key: plait doesn't know"),
        ("special_tokens: {newer_token: a}", r"special_tokens\.newer_token: plait doesn't know"),
        ("qat: {weight_dtype: int4}, neftune_noise_alpha: 5", "(?s)neftune_noise_alpha is 5.*qat.weight_dtype is int4"),
        ("plugins: [axolotl.integrations.liger.LigerPlugin, my.Plugin]", "plugins has my.Plugin"),
        ("liger_use_token_scaling: true", "liger_use_token_scaling is true"),
        ("rl: ebft", "no such objective"),
        ("datasets: [{path: a/b, type: input_output}]", "no such prompt strategy"),
        ("datasets: [{path: a/b, type: chat_template, roles_to_train: [user]}]", "roles_to_train"),
        ("datasets: [{path: a/b, type: chat_template, train_on_eos: none}]", "train_on_eos is none"),
        ("datasets: [{path: a/b, type: {format: '{instruction.__class__}'}}]", "may have only {instruction}"),
        ("datasets: [{type: alpaca}]", r"datasets\.0 has no path"),
        (
            "datasets: [{path: a/b, type: chat_template, chat_template: gemma}, {path: c/d, type: chat_template}]",
            "different chat templates",
        ),
        ("chat_template: metharme", "doesn't have this template"),
        (f"{LORA}, lora_target_modules: [lm_head]", "Move them to lora_modules_to_save"),
        ("unfrozen_parameters: ['^lm_head.weight$[:100]']", "no ranges"),
    ],
)
def test_what_would_change_the_training_is_refused(changes, message):
    with pytest.raises(plait.Refusal, match=message):
        converted(changes)
    assert not list(Path().glob("*.py"))


def test_keys_without_effect_are_each_reported():
    keys = ["liger_rope", "lora_mlp_kernel", "flash_attention", "tf32", "eval_sample_packing", "gptq_groupsize"]
    account = converted(", ".join(f"{key}: true" for key in keys)).account
    dropped = " ".join(line for line in account if line.startswith("  dropped"))
    assert all(key in dropped for key in keys)


@pytest.mark.parametrize(
    "changes",
    [
        "comet_api_key: hunter2, swanlab_lark_webhook_url: hunter2, mlflow_tracking_uri: 'http://me:hunter2@host'",
        "hf_use_auth_token: hunter2, hub_token: hunter2, model_kwargs: {token: hunter2}",
        "datasets: [{path: 'https://me:hunter2@host/rows.json', type: alpaca}]",
        "new_service_key: hunter2",
    ],
)
def test_secrets_reach_no_output(changes):
    Path("config.yml").write_text(yaml.safe_dump(BASE | yaml.safe_load(f"{{{changes}}}")))
    result = command("convert", "config.yml")
    assert result.exit_code in (0, 2)
    assert "hunter2" not in result.output + "".join(path.read_text() for path in Path().glob("*.py"))


def test_a_mix_of_types_trains_as_converted():
    save_with_tokenizer(Path("model"), "llama", max_position_embeddings=256)
    rows = {
        "tasks.jsonl": {"instruction": "the cat", "output": "sat"},
        "chats.jsonl": {"talk": [{"from": "human", "value": "the mat"}, {"from": "gpt", "value": "yes"}], "by": "a b"},
    }
    for name, row in rows.items():
        Path(name).write_text(f"{json.dumps(row)}\n" * 8)
    recipe = converted(
        f"base_model: model, {LORA}, lora_target_modules: '.*\\.(q|v)_proj', chat_template: alpaca, sequence_len: 200, "
        "sample_packing: true, gradient_accumulation_steps: 1, val_set_size: 0.25, evals_per_epoch: 2, datasets: ["
        "{path: tasks.jsonl, type: alpaca, split: 'train[:50%]'}, {path: chats.jsonl, type: chat_template, "
        "field_messages: talk, message_field_role: from, message_field_content: value}]"
    ).recipe
    run = plait.train(yaml.safe_load(recipe) | {"train.device": "cpu", "output.loggers": []})
    steps = metrics_of(run)
    assert len(steps) == -(-9 // read_recipe(run).train.batch_size) > 1
    assert sum(line["tokens"] for line in steps[:-1]) == pytest.approx(400 * (len(steps) - 1), rel=0.3)
    assert "eval_loss" in steps[-1]
    assert set(json.loads((run / "model/adapter_config.json").read_text())["target_modules"]) == {"q_proj", "v_proj"}

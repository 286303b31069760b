"""What `plait convert` makes of each framework's configs."""

import json
import subprocess
import sys
from textwrap import dedent

import pytest
import yaml
from typer.testing import CliRunner

from plait.cli.app import app
from plait.errors import Refusal
from plait.tools.convert.conversion import convert
from plait.training.recipes import read_recipe


def settings_of(conversion):
    sections = yaml.safe_load(conversion.recipe) or {}
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


@pytest.fixture
def converted(tmp_path):
    def run(content, name="config.json"):
        (tmp_path / name).write_text(dedent(content) if isinstance(content, str) else json.dumps(content))
        return convert(tmp_path / name)

    return run


def assert_gives(conversion, expected):
    """`expected` is `key=value` words; `null` is for a key that must be left out."""
    wanted = {key: yaml.safe_load(value) for key, value in (word.split("=") for word in expected.split())}
    assert {key: settings_of(conversion).get(key) for key in wanted} == wanted


def line_about(conversion, key):
    (line,) = (line for line in conversion.account[1:] if key in line.partition(": ")[0].replace(",", "").split())
    return line


def adam(kind="Adam", **params):
    return {"optimizer": {"type": kind, "params": params}}


def scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": params}}


MICRO, ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
CPU = {"device": "cpu"}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {"train_batch_size": 64},
            "train.batch_size=64 train.clip=1 train.precision=fp32 layout.zero=0 layout.data=null",
        ),
        ({"train_batch_size": 64, MICRO: 2, ACCUMULATION: 4}, "train.batch_size=64 layout.data=8"),
        ({"train_batch_size": 64, MICRO: 3, ACCUMULATION: 4}, "train.batch_size=64 layout.data=null"),
        ({MICRO: 2, ACCUMULATION: 3}, "train.batch_size=6 layout.data=null"),
        ({MICRO: 2, ACCUMULATION: "auto"}, "train.batch_size=null"),
        ({"gradient_clipping": "auto", "bf16": {"enabled": "auto"}}, "train.clip=null train.precision=null"),
        ({"fp16": {"enabled": "auto"}, "bfloat16": {"enabled": True}}, "train.precision=bf16"),
        ({MICRO: 1, "torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, "train.precision=bf16"),
        ({"zero_optimization": True}, "layout.zero=1"),
        ({"zero_optimization": {"stage": "auto"}}, "layout.zero=null"),
        (
            {"train_batch_size": 8, MICRO: 1, ACCUMULATION: 1, "zero_optimization": {"stage": 3, "mics_shard_size": 4}},
            "layout.data=8 layout.replicas=2 layout.zero=3",
        ),
        ({MICRO: 1, "tensor_parallel": {"autotp_size": 4}}, "layout.tensor=4"),
        ({MICRO: 1, "activation_checkpointing": {"partition_activations": False}}, "layout.recompute=null"),
        ({MICRO: 1, "activation_checkpointing": {"partition_activations": True}}, "layout.recompute=1"),
        (adam(), "optimizer.name=adamw optimizer.lr=0.001 optimizer.weight_decay=0 optimizer.schedule=constant"),
        (adam(adam_w_mode=False, betas=[0.8, 0.9]), "optimizer.name=adam optimizer.betas=[0.8,0.9]"),
        (adam("AdamW", adam_w_mode=False, torch_adam=True), "optimizer.name=adamw optimizer.weight_decay=0.01"),
        (adam(lr="auto", weight_decay="auto"), "optimizer.lr=null optimizer.weight_decay=null optimizer.schedule=null"),
        (adam("SGD", lr=0.1, momentum=0.9), "optimizer.name=sgd optimizer.momentum=0.9"),
        (
            adam("Muon", lr=0.02, momentum=0.9, betas=[0.8, 0.9]),
            "optimizer.name=muon optimizer.momentum=0.9 optimizer.betas=[0.8,0.9] optimizer.lr=null",
        ),
        (adam("Muon") | scheduler("WarmupLR", warmup_max_lr=0.02), "optimizer.schedule=constant optimizer.lr=null"),
        (adam("Adafactor", weight_decay=0.1), "optimizer.name=adafactor optimizer.weight_decay=0.1"),
        (adam("Lamb", lr=0.1), "optimizer.name=null optimizer.lr=null"),
        (
            adam(lr=0.5) | scheduler("WarmupLR", warmup_max_lr=0.25, warmup_min_lr=0.1),
            "optimizer.lr=0.25 optimizer.schedule=constant optimizer.warmup=1000 optimizer.min_lr=null",
        ),
        (
            scheduler("WarmupDecayLR", warmup_max_lr=0.5, warmup_min_lr=0.1, warmup_num_steps=5, total_num_steps=50),
            "optimizer.schedule=linear optimizer.min_lr=0.1 optimizer.warmup=5 train.steps=50",
        ),
        (scheduler("WarmupDecayLR", warmup_max_lr="auto", warmup_min_lr=0.1), "optimizer.min_lr=null"),
        (
            adam(lr=0.003) | scheduler("WarmupCosineLR", cos_min_ratio=0.1, total_num_steps=9),
            "optimizer.schedule=cosine optimizer.min_lr=0.0003 train.steps=9",
        ),
        (adam(lr=2e-5) | scheduler("WarmupDecayLR", total_num_steps=9), "optimizer.lr=0.001"),
        (scheduler("WarmupDecayLR", total_num_steps=9), "optimizer.lr=0.001"),
        (adam(lr=2e-5) | scheduler("WarmupLR"), "optimizer.lr=2.0e-5"),
        ({"gradient_clipping": 0}, "train.clip=0"),
        (
            {"train_batch_size": 12, MICRO: 2, ACCUMULATION: 3, "sequence_parallel_size": 4},
            "train.batch_size=12 layout.data=2 layout.context=4",
        ),
        (
            {
                MICRO: 3,
                "sequence_parallel_size": 2,
                "data_parallel_size": 4,
                "zero_optimization": {"mics_shard_size": 4},
            },
            "train.batch_size=12 layout.data=4 layout.context=2 layout.replicas=2",
        ),
        ({MICRO: 3, "data_parallel_size": 4}, "train.batch_size=3 layout.data=null layout.context=null"),
        (
            {MICRO: 1, "activation_checkpointing": {"cpu_checkpointing": True}},
            "layout.recompute=1 layout.offload_activations=true",
        ),
        (adam() | scheduler("OneCycle", cycle_max_lr=1), "optimizer.schedule=null"),
    ],
)
def test_deepspeed(converted, config, expected):
    assert_gives(converted(config), expected)


FSDP = "distributed_type: FSDP\nnum_processes: 8\nnum_machines: 2\nfsdp_config: "
MESH = "\nparallelism_config: {{parallelism_config_dp_replicate_size: 2, parallelism_config_dp_shard_size: 2, {}: 2}}"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("distributed_type: NO\nmixed_precision: no", "layout.data=1 train.precision=fp32"),
        (
            "distributed_type: MULTI_GPU\nfp16: true\nnum_processes: 4",
            "layout.data=4 layout.zero=0 train.precision=fp16",
        ),
        ("distributed_type: MULTI_CPU\nnum_processes: -1", "layout.data=null train.device=cpu"),
        ("distributed_type: MULTI_GPU\nmixed_precision: fp8", "train.precision=bf16"),
        ("distributed_type: MULTI_GPU\ndeepspeed_config: {zero_stage: 3}", "layout.zero=0"),
        ("distributed_type: DEEPSPEED", "layout.zero=2 train.clip=null"),
        ("distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 1, gradient_clipping: 5e-1}", "train.clip=0.5"),
        (FSDP + "{}", "layout.zero=3 layout.data=8 layout.replicas=null"),
        (FSDP + "{sharding_strategy: 2}", "layout.zero=2"),
        (FSDP + "{fsdp_sharding_strategy: 3}", "layout.zero=0"),
        (FSDP + "{fsdp_sharding_strategy: HYBRID_SHARD}", "layout.zero=3 layout.replicas=2"),
        (FSDP + "{fsdp_version: 1, fsdp_reshard_after_forward: HYBRID_SHARD_ZERO2}", "layout.zero=2 layout.replicas=2"),
        (FSDP + "{fsdp_version: 2, fsdp_reshard_after_forward: false, fsdp_sharding_strategy: 1}", "layout.zero=2"),
        (FSDP + "{fsdp_activation_checkpointing: true}", "layout.recompute=1"),
        (FSDP + MESH.format("parallelism_config_tp_size"), "layout.data=4 layout.replicas=2 layout.tensor=2"),
        (FSDP + MESH.format("parallelism_config_cp_size"), "layout.data=4 layout.replicas=2 layout.context=2"),
        (
            FSDP + "{fsdp_activation_checkpointing: true, fsdp_activation_checkpointing_offload: true}",
            "layout.recompute=1 layout.offload_activations=true",
        ),
        (FSDP + "{fsdp_activation_checkpointing_offload: false}", "layout.offload_activations=null"),
        (
            "distributed_type: DEEPSPEED\nnum_processes: 8\nparallelism_config: {parallelism_config_sp_size: 4}",
            "layout.data=2 layout.context=4",
        ),
        (
            "distributed_type: MEGATRON_LM\nnum_processes: 8\nmegatron_lm_config: "
            "{megatron_lm_context_parallel_size: 4, megatron_lm_expert_model_parallel_size: 8}",
            "layout.data=2 layout.context=4 layout.expert=8",
        ),
        (
            """
            distributed_type: MEGATRON_LM
            num_processes: 16
            megatron_lm_config:
              megatron_lm_tp_degree: 2
              megatron_lm_pp_degree: 4
              megatron_lm_sequence_parallelism: true
              megatron_lm_recompute_activations: true
              megatron_lm_use_distributed_optimizer: true
            """,
            "layout.data=2 layout.tensor=2 layout.pipeline=4 layout.sequence_parallel=true layout.recompute=1 "
            "layout.zero=1 train.clip=1",
        ),
    ],
)
def test_accelerate(converted, config, expected):
    assert_gives(converted(config, "config.yaml"), expected)


def test_the_first_accelerate_configs_were_json(converted):
    assert_gives(converted({"distributed_type": "MULTI_GPU", "fp16": False, "num_processes": 2}), "layout.data=2")


LAUNCHER = """
distributed_type: DEEPSPEED
num_processes: 4
mixed_precision: bf16
deepspeed_config: {deepspeed_config_file: elsewhere/ds.json}
"""


@pytest.mark.parametrize(("fp16", "precision"), [("auto", "bf16"), (True, "fp16")])
def test_accelerate_lends_its_ranks_to_a_deepspeed_file(converted, fp16, precision):
    converted({MICRO: 2, ACCUMULATION: 3, "fp16": {"enabled": fp16}, "zero_optimization": {"stage": 3}}, "ds.json")
    conversion = converted(LAUNCHER, "launch.yaml")
    assert_gives(conversion, f"train.batch_size=24 layout.data=4 layout.zero=3 train.precision={precision}")
    assert "train.batch_size" in line_about(conversion, MICRO)


def test_ranks_that_share_a_row_add_nothing_to_the_batch(converted):
    converted({MICRO: 2, ACCUMULATION: 3}, "ds.json")
    conversion = converted(LAUNCHER + "parallelism_config: {parallelism_config_sp_size: 2}", "launch.yaml")
    assert_gives(conversion, "train.batch_size=12 layout.data=2 layout.context=2")


def test_both_of_accelerates_ways_to_share_a_row_at_once_are_refused(converted):
    with pytest.raises(Refusal, match="Set one of them to 1"):
        converted(FSDP + "{}\nparallelism_config: {cp_size: 2, sp_size: 2}", "config.yaml")


def test_a_missing_deepspeed_file_is_named(converted):
    with pytest.raises(Refusal, match=r"elsewhere/ds\.json, which is missing"):
        converted(LAUNCHER, "launch.yaml")


CUBE = """
from colossalai.amp import AMP_TYPE
from colossalai.nn.optimizer import HybridAdam

SIDE = 2
BATCH_SIZE = 4 * SIDE
NUM_EPOCHS, SEQ_LEN = 10, 2**9
NUM_MICRO_BATCHES = BATCH_SIZE // 2
WARMUP_EPOCHS = 1
RATE: float = 1e-3
RATE /= 2
gradient_accumulation = 3
clip_grad_norm = 0.5
parallel = dict(data=2, pipeline=2, tensor=dict(size=SIDE**3, mode="3d"))
fp16 = dict(mode=AMP_TYPE.NAIVE)
optimizer = {"type": HybridAdam, "lr": RATE}
optimizer["weight_decay"] = 0.1
model = dict(type=tiny_gpt, checkpoint=True, num_chunks=2)
"""


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            CUBE,
            "layout.data=2 layout.pipeline=2 layout.tensor=8 layout.tensor_mode=3d layout.zero=0 layout.recompute=1 "
            "layout.pipeline_schedule=interleaved layout.micro_batch_tokens=1024 data.max_length=512 train.epochs=10 "
            "train.batch_size=48 train.clip=0.5 train.precision=fp16 optimizer.name=adamw optimizer.lr=0.0005 "
            "optimizer.weight_decay=0.1 optimizer.warmup=0.1",
        ),
        ("BATCH_SIZE = 4", "train.batch_size=4 train.clip=0 train.precision=fp32"),
        ("parallel = dict(pipeline=dict(size=2), tensor=dict(size=1, mode=None))", "layout.pipeline=2"),
        ("parallel = dict(tensor=dict(size=8, mode='2.5d', depth=2))", "layout.tensor=8 layout.tensor_depth=2"),
        (
            "BATCH_SIZE = 5\nparallel = dict(data=2, tensor=dict(size=4, mode='sequence'))",
            "layout.tensor=null layout.data=2 layout.context=4 train.batch_size=10",
        ),
        *(
            (
                "BATCH_SIZE, WORLD_SIZE = 5, 16\n"
                f"plugin = HybridParallelPlugin(2, 1, sp_size=4, enable_sequence_parallelism=True, {mode})",
                expected,
            )
            for mode, expected in [
                ("", "layout.context=4 layout.sequence_parallel=null layout.data=2 train.batch_size=10"),
                ("sequence_parallelism_mode='ring_attn'", "layout.context=4 layout.data=2 train.batch_size=10"),
                ("sequence_parallelism_mode='ring'", "layout.context=null layout.sequence_parallel=true layout.data=8"),
            ]
        ),
        ("zero = dict(level=2, clip_grad=2)", "layout.zero=2 train.clip=2"),
        ("zero = dict(model_config=dict(shard_strategy=TensorShardStrategy()))", "layout.zero=3 train.precision=fp16"),
        ("optimizer = bnb.optim.PagedAdamW8bit(lr=0.5)", "optimizer.name=adamw8bit optimizer.lr=0.5"),
        ("optimizer = dict(type=torch.optim.Adam)", "optimizer.name=adam optimizer.weight_decay=0"),
        ("from torch.optim import AdamW as Adam\noptimizer = dict(type=Adam)", "optimizer.weight_decay=0.01"),
        (
            "optimizer = HybridAdam(model.parameters(), lr=0.5, adamw_mode=False)",
            "optimizer.name=adam optimizer.lr=0.5",
        ),
        ("SEED = 1\nBATCH_SIZE = 4\nif big:\n    BATCH_SIZE = 8", "train.batch_size=null"),
        ("parallel = dict(pipeline=2)\nparallel.update(pipeline=4)", "layout.pipeline=null"),
        (
            "SEED = 1\nBATCH_SIZE = int(os.environ['ROWS'])\nNUM_EPOCHS = 1 / 0",
            "train.batch_size=null train.epochs=null",
        ),
        (
            "STAGES = 2\nbooster = Booster(plugin=HybridParallelPlugin(4, pp_size=STAGES, zero_stage=1, max_norm=1))",
            "layout.tensor=4 layout.pipeline=2 layout.zero=1 train.clip=1 train.precision=fp16",
        ),
        (
            "tp = 2\ndef main(tp):\n    plugin = GeminiPlugin(precision='bf16', tp_size=tp)",
            "layout.zero=3 layout.tensor=null train.precision=bf16 train.clip=0",
        ),
    ],
)
def test_colossalai(converted, config, expected):
    assert_gives(converted(config, "config.py"), expected)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("learning_rate: 1e-4\nfp16: true\ntrain_batch_size_warmup: 2", "train_batch_size_warmup: plait doesn't know"),
        ("gradient_accumulation_steps: 2\nbf16: true\nrate: 1", "no setting of TRL"),
    ],
)
def test_keys_that_deepspeed_shares_with_trainers_dont_make_its_config(converted, config, message):
    with pytest.raises(Refusal, match=message):
        converted(config, "config.yaml")


def test_a_deepspeed_config_may_have_keys_of_its_script(converted):
    assert_gives(converted({"zero_optimization": {"stage": 2}, "output_dir": "out"}), "layout.zero=2")


def test_python_is_never_run(converted, tmp_path):
    converted(f"BATCH_SIZE = 2\nSEED = open({str(tmp_path / 'ran')!r}, 'w').write('1')\nraise SystemExit", "config.py")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "name", "offload"),
    [
        ({"zero_optimization": {"stage": 2, "offload_optimizer": CPU, "offload_param": CPU}}, "a.json", "optimizer"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "a.json", "parameters"),
        ({"zero_optimization": {"stage": 2, "cpu_offload": True}}, "a.json", "optimizer"),
        (FSDP + "{offload_params: true}", "a.yaml", "parameters"),
        ("zero = dict(model_config=dict(tensor_placement_policy='auto'))", "a.py", "auto"),
        ("zero = dict(model_config=dict(tensor_placement_policy='cpu'))", "a.py", "parameters"),
        ("plugin = GeminiPlugin(offload_optim_frac=1.0)", "a.py", "optimizer"),
    ],
)
def test_offload(converted, config, name, offload):
    assert_gives(converted(config, name), f"layout.offload={offload}")


def auto_ep(**section):
    return {"expert_parallel": {"enabled": True, "autoep_size": 4, "preset_model": "mixtral"} | section}


def megatron(processes, tensor, expert):
    sizes = {"tp_degree": tensor, "expert_model_parallel_size": expert, "expert_tensor_parallel_size": 1}
    section = {f"megatron_lm_{key}": size for key, size in sizes.items()}
    return {"distributed_type": "MEGATRON_LM", "num_processes": processes, "megatron_lm_config": section}


@pytest.mark.parametrize(
    ("config", "name", "expected"),
    [
        (auto_ep(), "a.json", "layout.expert=4 layout.data=null"),
        (auto_ep() | {"train_batch_size": 16, MICRO: 2, ACCUMULATION: 1}, "a.json", "layout.expert=4 layout.data=8"),
        (auto_ep(enabled=False), "a.json", "layout.expert=null"),
        (auto_ep(enabled="auto"), "a.json", "layout.expert=null"),
        (auto_ep(autoep_size="auto"), "a.json", "layout.expert=null"),
        (megatron(16, 2, 8), "a.yaml", "layout.expert=8 layout.data=8 layout.tensor=2"),
        (megatron(16, 2, 8) | {"distributed_type": "MULTI_GPU"}, "a.yaml", "layout.expert=null"),
        ("plugin = MoeHybridParallelPlugin(tp_size=1, pp_size=2, ep_size=4)", "a.py", "layout.expert=4"),
        ("plugin = MoeHybridParallelPlugin(2, 1, 8)", "a.py", "layout.expert=8 layout.tensor=2"),
        ("plugin = HybridParallelPlugin(2, 1, 8)", "a.py", "layout.expert=null"),
        ("parallel = dict(moe=dict(size=2))", "a.py", "layout.expert=2"),
    ],
)
def test_expert_parallel(converted, config, name, expected):
    conversion = converted(config, name)
    assert_gives(conversion, expected)
    assert not any("not a setting" in line and "expert" in line for line in conversion.account)


def test_expert_ranks_that_lay_over_tensor_ranks_are_cut_to_the_data_ranks(converted):
    conversion = converted(megatron(8, 2, 8), "a.yaml")
    assert_gives(conversion, "layout.data=4 layout.expert=4 layout.tensor=2")
    assert any("layout.expert is 4 in place of 8" in note for note in conversion.notes)
    with pytest.raises(Refusal, match=r"layout\.expert=3"):
        converted(megatron(8, 2, 3), "a.yaml")


def test_remarks_give_reasons(converted):
    conversion = converted({MICRO: 2, "gradient_clipping": "auto", "fp16": {"loss_scale": 0}, "gradient_cliping": 1})
    assert "carried" in line_about(conversion, MICRO)
    assert "auto, so left to the training script; set train.clip" in line_about(conversion, "gradient_clipping")
    assert "dynamically" in line_about(conversion, "fp16.loss_scale")
    assert "not a setting" in line_about(conversion, "gradient_cliping")
    assert "how many ranks" in conversion.notes[0]
    assert "how many ranks" in conversion.recipe


def test_the_command_prints_a_recipe_that_plait_reads(tmp_path, logging_as_it_was):
    (tmp_path / "cube.py").write_text(CUBE)
    result = CliRunner().invoke(app, ["convert", str(tmp_path / "cube.py")])
    assert result.exit_code == 0
    assert "carried parallel.tensor.size -> layout.tensor" in result.stderr
    (tmp_path / "recipe.yaml").write_text(result.stdout)
    assert read_recipe(tmp_path / "recipe.yaml", ["model.name=a/b", "data.train=c"]).layout.as_layout().ranks == 32

    result = CliRunner().invoke(app, ["convert", str(tmp_path / "absent.json")])
    assert (result.exit_code, result.stdout) == (2, "")
    assert "absent.json: No such file" in result.stderr


def test_converting_needs_no_torch():
    code = "import sys, plait.cli.app, plait.tools.convert.conversion; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

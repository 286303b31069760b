"""The optimizer and the scheduler of a DeepSpeed config."""

from plait.tools.convert.config import ForeignConfig
from plait.tools.convert.draft import RecipeDraft
from plait.tools.convert.kinds import Amount, Count, Whole
from plait.tools.convert.optimizers import TORCH_ADAMW_DECAY, carry_min_lr, carry_optimizer, drop_optimizer

_SCHEDULES = {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}
_DEFAULT_WARMUP = 1000
_DEFAULT_DECAY_PEAK = 1e-3
_DEFAULT_COSINE_FLOOR = 1e-4


def carry_deepspeed_optimizer(draft: RecipeDraft, config: ForeignConfig) -> None:
    if config.has("optimizer"):
        _carry_optimizer(draft, config.section("optimizer"))
    if config.has("scheduler"):
        _carry_scheduler(draft, config)
    elif "optimizer.lr" in draft.settings:
        draft.set("optimizer.schedule", "constant")
        draft.notes.append("The config has no scheduler, so the rate is constant. Your script may have brought one.")


def _carry_optimizer(draft: RecipeDraft, optimizer: ForeignConfig) -> None:
    kind, arguments = optimizer.read_name("type"), optimizer.section("params")
    if kind.value == "sgd":
        carry_optimizer(draft, arguments, "sgd", kind)
    elif kind.value in ("adam", "adamw"):
        # DeepSpeed's Adam is AdamW unless told otherwise, and its AdamW always is.
        mode = arguments.read(bool, "adam_w_mode")
        name = "adam" if kind.value == "adam" and mode.value is False else "adamw"
        is_torch_adamw = arguments.read(bool, "torch_adam").value and name == "adamw"
        carry_optimizer(draft, arguments, name, kind, mode, default_decay=TORCH_ADAMW_DECAY if is_torch_adamw else 0.0)
    else:
        drop_optimizer(draft, optimizer, kind)


def _carry_scheduler(draft: RecipeDraft, config: ForeignConfig) -> None:
    kind, arguments = config.read_name("scheduler.type"), config.section("scheduler.params")
    schedule = _SCHEDULES.get(kind.value)
    if not schedule:
        config.section("scheduler").drop({"of DeepSpeed's schedulers, plait has the three named Warmup...": "*"})
        return
    draft.set("optimizer.schedule", schedule, kind)
    draft.carry("optimizer.warmup", arguments.read(Whole, "warmup_num_steps"), _DEFAULT_WARMUP)
    if schedule != "constant":
        draft.carry("train.steps", arguments.read(Count, "total_num_steps"))
    if schedule == "cosine":
        _carry_cosine_floor(draft, arguments)
    else:
        _carry_peak(draft, config, _DEFAULT_DECAY_PEAK if schedule == "linear" else None)
    if schedule == "linear":  # the decay ends where the warm-up began
        floor = arguments.read(Amount, "warmup_min_lr")
        carry_min_lr(draft, floor.value, floor)
    arguments.drop({"plait's warm-up is linear, from 0": "warmup_min_* warmup_type"})
    if draft.settings.get("optimizer.warmup") != 0 and arguments.read_name("warmup_type").value != "linear":
        draft.notes.append("DeepSpeed's warm-up is logarithmic by default. plait's is linear, so it rises later.")


def _carry_peak(draft: RecipeDraft, config: ForeignConfig, default: float | None) -> None:
    """These schedulers overwrite the optimizer's rate. WarmupLR has no default of its own, and then keeps it."""
    peak = config.read(Amount, "scheduler.params.warmup_max_lr")
    if peak.or_default(default) not in (None, draft.settings.get("optimizer.lr")):
        overwritten = config.read(Amount, "optimizer.params.lr")
        overwritten.carried_to.clear()
        overwritten.dropped_because = "the scheduler's warmup_max_lr overwrites it"
        if peak.value is None:
            draft.notes.append(
                f"Without warmup_max_lr, WarmupDecayLR peaks at {default}, whatever the optimizer's rate."
            )
    draft.carry("optimizer.lr", peak, default)


def _carry_cosine_floor(draft: RecipeDraft, arguments: ForeignConfig) -> None:
    ratio = arguments.read(Amount, "cos_min_ratio")
    share, lr = ratio.or_default(_DEFAULT_COSINE_FLOOR), draft.settings.get("optimizer.lr")
    if lr is not None and share is not None:
        carry_min_lr(draft, float(f"{lr * share:.12g}"), ratio)
    else:
        ratio.drop("set optimizer.min_lr to this share of optimizer.lr")

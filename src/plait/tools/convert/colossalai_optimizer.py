"""The optimizer and the schedule of a ColossalAI config."""

from plait.tools.convert.config import ForeignConfig
from plait.tools.convert.draft import RecipeDraft
from plait.tools.convert.kinds import Amount, Fraction, Whole
from plait.tools.convert.optimizers import TORCH_ADAMW_DECAY, carry_min_lr, carry_optimizer, drop_optimizer

_TORCH = {"adam": "adam", "adamw": "adamw", "sgd": "sgd", "fusedsgd": "sgd"}
_OWN_ADAMS = ("hybridadam", "cpuadam", "fusedadam")
_SCHEDULES = {"cosineannealinglr": "cosine", "cosineannealingwarmuplr": "cosine", "linearwarmuplr": "linear"}


def carry_colossalai_optimizer(draft: RecipeDraft, config: ForeignConfig) -> None:
    if config.has("optimizer"):
        _carry_optimizer(draft, config.section("optimizer"))
    for key, names in (("lr", ("LEARNING_RATE", "LR", "lr")), ("weight_decay", ("WEIGHT_DECAY", "weight_decay"))):
        constant = config.read(Amount, *names)
        if not config.has(f"optimizer.{key}") or draft.settings.get(f"optimizer.{key}") == constant.value:
            draft.carry(f"optimizer.{key}", constant)
        else:
            constant.drop(f"the optimizer has its own {key}")
    floor = config.read(Amount, "MIN_LR")
    carry_min_lr(draft, floor.value, floor)
    _carry_warmup(draft, config)
    scheduler = config.read_name("lr_scheduler.type")
    draft.set("optimizer.schedule", _SCHEDULES.get(scheduler.value), scheduler)
    config.section("lr_scheduler").drop({"the script decides whether it counts steps or epochs; see optimizer.*": "*"})


def _carry_optimizer(draft: RecipeDraft, optimizer: ForeignConfig) -> None:
    kind = optimizer.read_name("type")
    if kind.value in _OWN_ADAMS:
        mode = optimizer.read(bool, "adamw_mode", "adam_w_mode")
        carry_optimizer(draft, optimizer, "adam" if mode.value is False else "adamw", kind, mode)
    elif name := _TORCH.get(kind.value):
        carry_optimizer(draft, optimizer, name, kind, default_decay=TORCH_ADAMW_DECAY if name == "adamw" else 0.0)
    else:
        drop_optimizer(draft, optimizer, kind)
    optimizer.drop({"plait hands the optimizer its parameters": "argument_1 params model_params"})


def _carry_warmup(draft: RecipeDraft, config: ForeignConfig) -> None:
    steps, share = config.read(Whole, "WARMUP_STEPS"), config.read(Fraction, "WARMUP_FRACTION", "WARMUP_RATIO")
    epochs, all_epochs = config.read(Amount, "WARMUP_EPOCHS"), draft.settings.get("train.epochs")
    if steps.value is not None or share.value is not None:
        draft.carry("optimizer.warmup", share if steps.value is None else steps)
    elif epochs.value is not None and epochs.value < (all_epochs or 0):
        draft.set("optimizer.warmup", epochs.value / all_epochs, epochs)
    for entry in (steps, share, epochs):
        entry.drop("optimizer.warmup takes one number: steps, or a share of the run")

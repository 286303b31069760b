"""An optimizer's arguments, which all frameworks name as torch does."""

from plait.tools.convert.config import ConfigEntry, ForeignConfig
from plait.tools.convert.draft import RecipeDraft
from plait.tools.convert.kinds import Amount, Betas, Fraction

TORCH_ADAMW_DECAY = 0.01
_DEFAULT_LR = 1e-3


def carry_optimizer(
    draft: RecipeDraft, arguments: ForeignConfig, name: str, *sources: ConfigEntry, default_decay: float = 0.0
) -> None:
    draft.set("optimizer.name", name, *sources)
    draft.carry("optimizer.lr", arguments.read(Amount, "lr"), _DEFAULT_LR)
    if name == "sgd":
        draft.carry("optimizer.momentum", arguments.read(Fraction, "momentum"))
    else:
        draft.carry("optimizer.betas", arguments.read(Betas, "betas"))
        draft.carry("optimizer.eps", arguments.read(Amount, "eps"))
    draft.carry("optimizer.weight_decay", arguments.read(Amount, "weight_decay"), default_decay)
    if draft.settings.get("optimizer.weight_decay"):
        draft.notes.append("plait's weight decay skips biases and norms. Your script may have decayed them too.")
    arguments.drop({"plait's optimizers have no such option": "amsgrad nesterov dampening bias_correction maximize"})


def drop_optimizer(draft: RecipeDraft, section: ForeignConfig, kind: ConfigEntry) -> None:
    """Another optimizer's rate and decay would mislead."""
    reason = "it can't be told which optimizer this is" if kind.value is None else "plait has adamw, adam and sgd only"
    section.drop({reason: "*"})
    draft.notes.append("The optimizer is not carried over. Choose optimizer.name, and a rate that suits it.")


def carry_min_lr(draft: RecipeDraft, min_lr: float | None, source: ConfigEntry) -> None:
    if min_lr and min_lr > draft.settings.get("optimizer.lr", 0):
        source.drop("optimizer.lr is unknown or lower; set it, and then optimizer.min_lr")
    else:
        draft.set("optimizer.min_lr", min_lr, source)

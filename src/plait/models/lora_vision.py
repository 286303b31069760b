"""What the globs of `model.lora` mean in a vision tower and its projector, whose layers have the decoder's names."""

import logging
import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from torch import nn

from plait.errors import Refusal
from plait.models.vision import Vision
from plait.names import REGEX, is_inside, leaf, matches, parent

log = logging.getLogger("plait")


def vision_targets(
    model: nn.Module,
    vision: Vision,
    layers: Sequence[str],
    globs: Sequence[str],
    in_text: Collection[str],
    train_vision: bool,
) -> tuple[set[str], list[str]]:
    """Return those of the tower's and projector's linear `layers` to adapt, and the globs that are left for the rest.

    `in_text` has the globs that match in the language model.
    """
    parts = (*vision.modules, *vision.projector)
    # The tower or projector stands for its layers, and so does a module that only wraps one.
    holders = [*parts, *(parent(name) for name in layers if len([*model.get_submodule(parent(name)).children()]) == 1)]
    found = {}
    for glob in globs:
        if glob.startswith(REGEX):
            named = [name for name in layers if re.fullmatch(glob.removeprefix(REGEX), name)]
        else:
            named = [name for name in (*layers, *holders) if matches(name, f"**.{glob}")]
        found[glob] = {layer for layer in layers if any(is_inside(layer, name) for name in named)}
    only_here = [glob for glob in globs if found[glob] and glob not in in_text]
    asking = globs if train_vision else [glob for glob in only_here if _names_one_of(parts, glob)]
    asking = [*asking, *(glob for glob in globs if glob.startswith(REGEX))]  # it has whole names, as in peft
    targets = {layer for glob in asking for layer in found[glob]}
    for glob in (glob for glob in only_here if glob not in asking):
        part = next(leaf(part) for part in reversed(parts) if is_inside(min(found[glob]), part))
        message = (
            f"model.lora.targets has {glob!r}, which only {part} has, and LoRA stays off that unless it is asked for. "
            f"Write {part}.**.{glob}, or set model.train_vision=true."
        )
        if not (targets or in_text):
            raise Refusal(message)
        log.warning(message)
    if train_vision and not any(map(vision.in_tower, targets)) and (tower := {*filter(vision.in_tower, layers)}):
        log.info("model.lora.targets names no layer of the vision tower, so all of its linear layers get LoRA.")
        targets |= tower
    return targets, [glob for glob in globs if glob not in only_here]


def _names_one_of(modules: Sequence[str], glob: str) -> bool:
    return any(fnmatchcase(leaf(name), part) for part in glob.split(".") if part.strip("*") for name in modules)

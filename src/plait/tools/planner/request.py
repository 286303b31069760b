"""The flags of `plait plan`, which are checked before torch is imported."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from plait.config.hardware import HERE, check_name
from plait.config.layout import parse_bytes
from plait.config.recipe import Recipe
from plait.errors import Refusal

MAX_SEARCH_RANKS = 2**14
_KEYS_OF_THE_MESH = ("data", "replicas", "context", "expert", "tensor", "tensor_mode", "tensor_depth", "pipeline")


@dataclass(frozen=True)
class PlanRequest:
    recipe: Recipe
    ranks: int | None
    memory: int | None
    """The memory of each rank."""
    hardware: str | None
    searches: bool
    host_memory: int | None = None
    """What the host has for each rank, in place of the hardware's."""
    image_tokens: int | None = None
    """Each row is taken to have so many, in place of data with images."""
    tries: int | None = None
    """So many of the best layouts are run, and ranked by their measured times."""

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        ranks: int | None,
        memory: str | None,
        hardware: str | None,
        host_memory: str | None = None,
        image_tokens: int | None = None,
        tries: int | None = None,
    ) -> "PlanRequest":
        layout = recipe.layout.as_layout()
        if ranks is not None and not 1 <= ranks <= MAX_SEARCH_RANKS:
            raise Refusal(f"--ranks is {ranks}; it takes a whole number from 1 to {MAX_SEARCH_RANKS:,}, such as 8.")
        if ranks is not None and layout.data is None and ranks % replace(layout, expert=1).ranks == 0:
            layout.on(ranks)  # it refuses an expert size that the ranks can't give, and names those that they can
        if ranks is not None and (ranks % layout.ranks or (ranks > layout.ranks and not has_free_axis(recipe))):
            raise cannot_make(recipe, ranks)
        if image_tokens is not None and image_tokens < 1:
            raise Refusal(f"--image-tokens is {image_tokens}; it takes a whole number above 0, such as 1024.")
        if tries is not None:
            _check_can_try(recipe, tries, image_tokens)
        hardware = None if hardware is None else check_name(hardware)
        if recipe.train.device == "cpu" and hardware not in (None, HERE):
            raise Refusal(f"--hardware {hardware} is a GPU, but train.device=cpu. Set train.device=null.")
        size = parse_bytes(layout.device_memory) if memory is None else parse_bytes(memory, "--memory")
        host = None if host_memory is None else parse_bytes(host_memory, "--host-memory")
        searches = any(flag is not None for flag in (ranks, memory, tries))
        return cls(recipe, ranks, size, hardware, searches, host, image_tokens, tries)


def _check_can_try(recipe: Recipe, tries: int, image_tokens: int | None) -> None:
    if tries < 1:
        raise Refusal(f"--try is {tries}; it takes a whole number above 0, such as 3.")
    if image_tokens:
        raise Refusal("--try needs real pictures to run a tower. Give data.train with images, without --image-tokens.")
    if recipe.rollout.server:
        raise Refusal(
            "--try would replace the weights of rollout.server, which another run may be using. "
            "Set rollout.server=null to try layouts that sample on their own ranks, or leave --try out."
        )


def fixed_keys(recipe: Recipe) -> dict[str, Any]:
    return recipe.layout.model_dump(exclude_unset=True, exclude_none=True)


def format_settings(keys: Mapping[str, Any]) -> str:
    return " ".join(f"layout.{key}={value}" for key, value in keys.items())


def has_free_axis(recipe: Recipe) -> bool:
    """Tell whether the recipe leaves an axis open that could take more ranks."""
    return not fixed_keys(recipe).keys() >= {"data", "tensor", "pipeline"}


def cannot_make(recipe: Recipe, ranks: int) -> Refusal:
    named = format_settings({key: value for key, value in fixed_keys(recipe).items() if key in _KEYS_OF_THE_MESH})
    return Refusal(
        f"{named} can't make {ranks} ranks, and a search keeps the settings that are given. "
        "Give other --ranks, or clear the recipe's layout with layout=null."
    )

"""What the other frameworks keep off the GPU."""

from plait.tools.convert.config import ConfigEntry
from plait.tools.convert.draft import RecipeDraft

DEVICES = {"none": False, "false": False, "cuda": False, "cpu": True, "nvme": True, "true": True}
"""Whether a device, or an older switch, offloads."""


def carry_offload(draft: RecipeDraft, **switches: list[ConfigEntry]) -> None:
    """The keywords are values of `layout.offload`. Offloading parameters takes the optimizer along."""
    offload = next((name for name in ("auto", "parameters", "optimizer") if _any_on(switches.get(name, []))), None)
    for switch in (switch for group in switches.values() for switch in group):
        if switch.value or switch.is_open:
            draft.set("layout.offload", offload, switch)
        else:
            switch.drop("turned off")
        if str(switch.written).lower() == "nvme" and "layout.offload" in draft.settings:
            draft.notes.append("What was offloaded to NVMe goes to the host's memory.")


def _any_on(switches: list[ConfigEntry]) -> bool:
    return any(switch.value for switch in switches)

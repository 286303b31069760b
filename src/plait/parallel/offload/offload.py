"""Which units live on the host, and when their weights and gradients travel.

| `layout.offload` | on the host | the device's copy of a shard |
| optimizer | what trains | comes once a call |
| parameters | all | comes for each use, one block ahead |
| auto | all, until the first step has shown what fits | either |
"""

import logging
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from plait.compat import fsdp
from plait.distributed import memory
from plait.distributed.collectives import all_gather_call, run_on_all
from plait.errors import Refusal
from plait.parallel.offload import transfers
from plait.parallel.offload.transfers import CopyStreams, PendingCopy
from plait.parallel.offload.unit import OffloadedUnit, host_dtypes

log = logging.getLogger("plait")

Costs = dict[str, tuple[int, int]]
"""By unit, the bytes of its copy, and those of all its state."""


class Offload:
    def __init__(
        self, modules: Mapping[str, Any], mode: str, gathers_often: bool, device: torch.device, dtype: torch.dtype
    ) -> None:
        """`modules` are the FSDP units by path: the blocks in their order, and the root."""
        self._way = CopyStreams.to(device)
        self._order = sorted(modules, key=bool)
        self._units: dict[str, OffloadedUnit] = {}
        self._ahead: OffloadedUnit | None = None
        self._leaving: PendingCopy | None = None
        self.is_settled = mode != "auto"
        taken = {
            name: [own for own in fsdp.managed_params(module) if mode != "optimizer" or own.parameter.requires_grad]
            for name, module in modules.items()
        }
        run_on_all("Engine", lambda: _check_host([own for slots in taken.values() for own in slots], mode, dtype))
        for name, module in modules.items():
            if slots := taken[name]:
                self._units[name] = OffloadedUnit(module, slots, self._way, dtype)
                self._units[name].keeps_copy = mode == "optimizer" and gathers_often and name != ""
                fsdp.around_gathering(module, partial(self._before_gather, name), partial(self._after_gather, name))
                fsdp.after_reduction(module, partial(self._after_reduction, name))

    def take_over(self, name: str, slot: fsdp.ManagedParam) -> None:
        if (unit := self._units.get(name)) and slot in unit.shards:
            unit.take_over(slot)

    @property
    def streamed_bytes(self) -> int:
        """The most that is on the device of what is streamed: the root, and two blocks, with their gradients."""
        sizes = {name: unit.resident_bytes for name, unit in self._units.items()}
        return sizes.pop("", 0) + 2 * max(sizes.values(), default=0)

    def finish(self, with_gradients: bool) -> None:
        """At the end of a call. No copy outlasts it, so none can be stale."""
        self._await_gradients()
        for unit in self._units.values():
            unit.release()
        self._ahead = None
        self._way.finish()
        for unit in self._units.values():
            unit.finish(with_gradients)

    def settle(self, room: float) -> None:
        """Keep as much on the device as fits into `room` bytes."""
        costs = {name: (unit.copy_bytes, unit.resident_bytes) for name, unit in self._units.items()}
        copied, resident = _place_units(all_gather_call("step", lambda: (room, costs)))
        for name in costs:
            self._units[name].keeps_copy = name in copied
            if name in resident:
                self._units.pop(name).move_in()
        self.is_settled = True
        moved, total = (sum(costs[name][1] for name in costs if name in own) for own in (resident, costs))
        log.info(
            "Offload: %.1f of %.1f GiB of weights and their state stay on the device. Of the other blocks, "
            "%d come once a step and %d for each use.",
            *(moved / 2**30, total / 2**30, len(copied & self._units.keys()), len(self._units.keys() - copied - {""})),
        )

    def _before_gather(self, name: str, is_backward: bool) -> bool:
        unit = self._units.get(name)
        # A gather from a copy that was there before needn't wait for compute, and so runs beside it.
        is_new = unit is not None and not (unit.keeps_copy and unit.has_copy)
        if unit and is_new:
            unit.receive()
        place = self._order.index(name) + (-1 if is_backward else 1)
        following = self._units.get(self._order[place]) if 0 < place < len(self._order) else None
        if self._ahead and self._ahead not in (unit, following) and not self._ahead.keeps_copy:
            self._ahead.release()  # a pipeline has turned to another stage
        self._ahead = following if following and not fsdp.is_gathered(following.module) else None
        if self._ahead:
            self._ahead.send_for()
        return is_new

    def _after_gather(self, name: str) -> None:
        if (unit := self._units.get(name)) and (not unit.keeps_copy or fsdp.stays_gathered(unit.module)):
            unit.release()

    def _after_reduction(self, name: str, reduced: Any) -> None:
        if (unit := self._units.get(name)) and (leaving := unit.send_gradients(reduced)):
            self._await_gradients()  # those of the block before, which have had this one's backward pass to leave
            self._leaving = leaving

    def _await_gradients(self) -> None:
        for buffer in self._way.arrived(self._leaving) if self._leaving else ():
            transfers.free_storage(buffer)
        self._leaving = None


def _check_host(slots: list[fsdp.ManagedParam], mode: str, dtype: torch.dtype) -> None:
    """The system would kill the rank without a word."""
    sizes: Counter[str] = Counter()
    for slot in slots:
        sizes.update({name: slot.padded_shape.numel() * own.itemsize for name, own in host_dtypes(slot, dtype).items()})
    weights, gradients = (sizes["master"] + sizes["narrow"]) / 2**30, sizes["gradient"] / 2**30
    room = memory.capacity(torch.device("cpu")) / 2**30
    if weights + gradients > room:
        raise Refusal(
            f"layout.offload={mode} needs {weights + gradients:.1f} GiB of the host for weights and gradients, "
            f"and a rank's share is {room:.1f} GiB. Use more machines, or train less, as with model.lora=true."
        )
    if weights + 3 * gradients > room and mode != "auto":
        log.warning("Adam's state may not fit the host beside the weights. layout.offload=auto uses the device too.")


def _place_units(ranks: list[tuple[float, Costs]]) -> tuple[set[str], set[str]]:
    """The units whose copies stay, since those save the most traffic for their bytes, and then those that move in.

    All holders of a unit decide alike: the host's and the device's optimizers round differently.
    """
    rooms, names = [room for room, _ in ranks], list(dict.fromkeys(name for _, costs in ranks for name in costs))

    def takes(needs: list[int]) -> bool:
        if fits := all(need <= room or not need for need, room in zip(needs, rooms, strict=True)):
            rooms[:] = (room - need for need, room in zip(needs, rooms, strict=True))
        return fits

    sizes = {name: [costs.get(name, (0, 0)) for _, costs in ranks] for name in names}
    copied = {name for name in names if name and takes([copy for copy, _ in sizes[name]])}
    return copied, {name for name in names if takes([whole - copy * (name in copied) for copy, whole in sizes[name]])}

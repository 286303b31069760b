"""One layout's memory and time on some hardware."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from plait.engine.choose import MAX_MEMORY_FRACTION
from plait.engine.estimate.demand import MicroBatchStats
from plait.engine.estimate.memory import MemoryEstimate, TensorBytes, estimate_peak_memory
from plait.layout import Layout
from plait.tools.planning.hardware import Hardware
from plait.tools.planning.probed import EstimateInputs, ProbedModel
from plait.tools.planning.timing import PassCounts, Seconds, Traffic, time_step


class Forecast(NamedTuple):
    layout: Layout
    memory: MemoryEstimate
    seconds: Seconds
    traffic: Traffic
    micro: MicroBatchStats

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds)


@dataclass(frozen=True)
class Forecaster:
    probed: ProbedModel
    hardware: Hardware
    passes: PassCounts
    given_memory: int | None
    """For each rank, in place of the hardware's."""

    def capacity(self, ranks: int) -> int:
        return self.given_memory or self.hardware.memory_of_a_rank(ranks)

    def __call__(self, layout: Layout) -> Forecast:
        case = self.probed.case(layout)
        memory, offloaded = self.settled(case, estimate_peak_memory(*case))
        return Forecast(layout, memory, *time_step(case, self.hardware, self.passes, offloaded), case.micro)

    def fits(self, layout: Layout) -> bool:
        if not self.has_room(layout):
            return False
        case = self.probed.case(layout)
        return layout.offload == "none" or self.fits_host(self.settled(case, estimate_peak_memory(*case))[0])

    def has_room(self, layout: Layout) -> bool:
        return self.within_margin(self.worst_peak(layout), layout)

    def within_margin(self, peak: float, layout: Layout) -> bool:
        return peak <= MAX_MEMORY_FRACTION * self.capacity(layout.ranks)

    def worst_peak(self, layout: Layout) -> float:
        """With the longest row that the data may have, and with `auto` leaving all on the host."""
        return estimate_peak_memory(*self.probed.case(layout, at_worst=True)).peak

    def fits_host(self, memory: MemoryEstimate) -> bool:
        return memory.is_cpu or memory.host <= MAX_MEMORY_FRACTION * self.hardware.host_memory

    def settled(self, case: EstimateInputs, memory: MemoryEstimate) -> tuple[MemoryEstimate, float]:
        """After `auto` has filled the device, with the share of the state that it has left on the host."""
        if case.layout.offload != "auto" or memory.is_cpu or not memory.host:
            return memory, 1
        room = MAX_MEMORY_FRACTION * self.capacity(case.layout.ranks) - memory.peak
        share = min(1.0, max(0.0, room / memory.host))
        whole = estimate_peak_memory(*case._replace(layout=replace(case.layout, offload="none"))).tensors
        tensors = TensorBytes(
            *(least + share * (most - least) for least, most in zip(memory.tensors, whole, strict=True))
        )
        # The first step runs with all weights and gradients on the host.
        first = 2 / (2 + case.anatomy.demand.moments)
        return memory._replace(tensors=tensors, host=max(first, 1 - share) * memory.host), 1 - share

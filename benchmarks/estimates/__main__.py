"""`plait plan` against real runs on this machine's cores: peak memory, step time, and the place of its first choice."""

import argparse
import json
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.estimates.measuring import Measured, measure
from benchmarks.estimates.workloads import FITTED, HELD_OUT
from plait.config.hardware import Hardware
from plait.config.layout import Layout, format_layout
from plait.resolve.auto_layout import MAX_MEMORY_FRACTION
from plait.tools.planner.api import open_forecaster, resolve_layout, search_layouts
from plait.tools.planner.forecast import Forecast
from plait.tools.planner.request import PlanRequest
from plait.training.recipes import read_recipe

RANKS = 2
"""Of the searches."""
FEWEST_RIVALS = 8


class Trial(NamedTuple):
    forecast: Forecast
    measured: Measured

    @property
    def errors(self) -> tuple[float, float]:
        memory, seconds = self.measured
        return self.forecast.memory.peak / memory - 1, self.forecast.step_seconds / seconds - 1


class Race(NamedTuple):
    name: str
    given: int
    """As `--memory`."""
    limit: int
    """For the measured peak of a rival."""


@dataclass(frozen=True)
class Record:
    """What has been measured already isn't measured again."""

    file: Path

    def recall(self, key: str, find: Callable[[], Any]) -> Any:
        known = json.loads(self.file.read_text()) if self.file.exists() else {}
        if key not in known:
            known[key] = find()
            self.file.write_text(json.dumps(known, indent=1))
        return known[key]


def try_workload(name: str, folder: Path, record: Record, rounds: int) -> list[Trial]:
    workload = (FITTED | HELD_OUT)[name]
    words = workload.written_to(folder / name)
    request = PlanRequest.of(read_recipe(None, words), RANKS, None, None)
    forecaster, _ = open_forecaster(request)
    forecaster = replace(forecaster, hardware=Hardware(**record.recall(name, lambda: asdict(forecaster.hardware))))
    trials: dict[Layout, Trial] = {}

    def run(layout: Layout, turn: int = 1) -> Layout:
        settings = format_layout(layout)
        measured = Measured(*record.recall(f"{name} {settings} #{turn}", lambda: measure(words + settings.split())))
        fastest = min(measured, trials[layout].measured if layout in trials else measured, key=lambda own: own[1])
        trials[layout] = Trial(forecaster(layout), fastest)
        return layout

    def first_choice(race: Race) -> Layout:
        """One that only names another budget for the same micro-batches would race against itself."""
        best = search_layouts(request, replace(forecaster, given_memory=race.given))[0]
        same = (
            layout
            for layout, trial in trials.items()
            if trial.forecast.micro == best.micro
            and replace(best.layout, micro_batch_tokens=layout.micro_batch_tokens) == layout
        )
        return next(same, best.layout)

    for text in workload.layouts:
        recipe = read_recipe(None, [*words, *(f"layout.{word}" for word in text.split())])
        run(resolve_layout(recipe.layout.as_layout(), forecaster))
    peaks = [trial.measured.peak_memory for layout, trial in trials.items() if layout.ranks == RANKS]
    races = _races(forecaster.capacity(RANKS), int(median(peaks))) if len(peaks) >= FEWEST_RIVALS else []
    firsts = {race: run(first_choice(race)) for race in races}
    rivals = [layout for layout in trials if layout.ranks == RANKS and firsts]
    for turn, layout in product(range(2, rounds + 1), rivals):
        run(layout, turn)

    print(f"\n{name}: measured, each with the error of its estimate")
    for layout, trial in trials.items():
        (peak, seconds), errors = trial.measured, trial.errors
        print(f"{peak / 2**20:6.0f} MiB {errors[0]:+4.0%} {seconds:6.2f} s {errors[1]:+4.0%}  {briefly(layout)}")
    for race, first in firsts.items():
        place = place_of(first, {layout: trials[layout].measured for layout in rivals}, race)
        print(f"{race.name}, {race.given / 2**20:.0f} MiB: the first choice {place}: {briefly(first)}", flush=True)
    return list(trials.values())


def _races(capacity: int, half: int) -> list[Race]:
    """Half of the layouts need more than `half`."""
    return [
        Race("ample memory", capacity, capacity),
        Race("tight, and all keep the search's margin", round(half / MAX_MEMORY_FRACTION), half),
        Race("tight, and rivals use the margin up", half, half),
    ]


def place_of(first: Layout, measured: Mapping[Layout, Measured], race: Race) -> str:
    peak, seconds = measured[first]
    if peak > race.given:
        return "doesn't fit"
    rivals = [own.step_seconds for layout, own in measured.items() if own.peak_memory <= race.limit or layout == first]
    place, behind = 1 + sorted(rivals).index(seconds), seconds / min(rivals) - 1
    return f"is number {place} of the {len(rivals)} that fit, {behind:.0%} behind the fastest"


def briefly(layout: Layout) -> str:
    return format_layout(layout).replace("layout.", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=[*HELD_OUT, *FITTED], default=list(HELD_OUT))
    parser.add_argument("--record", type=Path, help="a file of measurements, to which only the missing ones are added")
    parser.add_argument(
        "--rounds", type=int, default=4, help="runs of each layout in a race, of which the fastest counts"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="plait-estimates-") as folder:
        record = Record(options.record or Path(folder, "record.json"))
        trials = [
            trial for name in options.workloads for trial in try_workload(name, Path(folder), record, options.rounds)
        ]
    print()
    for figure, errors in zip(
        ("peak memory", "step time"), zip(*(each.errors for each in trials), strict=True), strict=True
    ):
        print(
            f"{figure}: off by {median(map(abs, errors)):.0%} in the median of {len(errors)} runs, "
            f"from {min(errors):+.0%} to {max(errors):+.0%}; {sum(abs(each) > 0.15 for each in errors)} beyond 15%"
        )


if __name__ == "__main__":
    main()

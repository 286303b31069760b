"""Whether `plait plan --try 3` picks a layout within 5% of the fastest of all that fit, on two CPU ranks.

All distinct layouts of the search run once, and so does the best of each mesh with half and with twice its micro-batch.
The fastest of those then race against the pick. So the verdict rests on none of the runs that made the pick.
"""

import argparse
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.estimates.__main__ import RANKS, briefly
from benchmarks.estimates.workloads import TRIED
from plait.config.layout import Layout
from plait.tools.planner.api import open_forecaster, run_planner, search_layouts
from plait.tools.planner.forecast import Forecast, Forecaster
from plait.tools.planner.race import Race, pick_distinct
from plait.tools.planner.request import PlanRequest
from plait.tools.planner.search import best_by_mesh
from plait.training.recipes import read_recipe

TRIES, FINALISTS, GOAL = 3, 2, 0.05


def all_that_fit(found: list[Forecast], forecaster: Forecaster) -> list[Layout]:
    layouts = pick_distinct(found, len(found))
    for best in best_by_mesh(found).values():
        tokens = best.layout.micro_batch_tokens or 0
        for other in (replace(best.layout, micro_batch_tokens=size) for size in (tokens // 2, tokens * 2)):
            if forecaster(other).micro.number != best.micro.number and forecaster.fits(other):
                layouts.append(other)
    return layouts


def behind_the_best(name: str, folder: Path) -> float:
    request = PlanRequest.of(read_recipe(None, TRIED[name].written_to(folder / name)), RANKS, None, None, tries=TRIES)
    answer = run_planner(request)
    pick = answer.forecasts[0].layout
    forecaster, _ = open_forecaster(request)
    race, once = Race(request.recipe, forecaster), {}
    print(f"\n{name}: each layout once, with the error of its uncorrected estimate")
    for layout in all_that_fit(search_layouts(request, forecaster), forecaster):
        once[layout] = seconds = race.time_once(layout).seconds
        error, mark = forecaster(layout).step_seconds / seconds - 1, "tried" * (layout in answer.trials)
        print(f"{1000 * seconds:6.0f} ms {error:+5.0%} {mark:5} {briefly(layout)}", flush=True)
    rivals = sorted(once.keys() - {pick}, key=once.__getitem__)[:FINALISTS]
    race.run([pick, *rivals])
    final = {layout: trial.seconds for layout, trial in race.trials.items() if trial.seconds}
    print("The final:")
    for layout, seconds in final.items():
        print(f"{1000 * seconds:6.0f} ms {'pick' * (layout == pick):>11} {briefly(layout)}")
    behind = final[pick] / min(final.values()) - 1
    print(f"{name}: the pick is {behind:.1%} behind the fastest of {len(once)} layouts", flush=True)
    return behind


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(TRIED), default=list(TRIED))
    names = parser.parse_args().workloads
    with tempfile.TemporaryDirectory(prefix="plait-estimates-") as folder:
        behind = []
        for name in names:
            os.environ["PLAIT_CACHE"] = f"{folder}/{name}/cache"  # no earlier measurement helps
            behind.append(behind_the_best(name, Path(folder)))
    met = sum(each <= GOAL for each in behind)
    print(f"\nWithin {GOAL:.0%} on {met} of {len(behind)} recipes.")
    sys.exit(met < len(behind))


if __name__ == "__main__":
    main()

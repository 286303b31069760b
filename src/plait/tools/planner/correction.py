"""Correcting estimated step times by what was measured on the same hardware.

The logarithm of measured over estimated time is fitted as a Gaussian process, in which runs err alike as far as they
are alike. So a run that was measured gets about its measured time, and one that resembles none moves little.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from math import exp, log

import numpy as np

from plait.config.layout import format_layout
from plait.config.recipe import Recipe
from plait.errors import printable
from plait.tools.planner.forecast import Forecast, Forecaster
from plait.tools.planner.machine import measurements_on
from plait.tools.planner.measurements import Measurement
from plait.tools.planner.search import mesh_key
from plait.tools.planner.timing import Seconds

# How far estimates are assumed to stray, as standard deviations of that logarithm, by what the runs have in common.
_HARDWARE, _DURATION, _WORKLOAD, _MESH, _RUN = 0.15, 0.3, 0.3, 0.1, 0.15
_PART = 0.7
"""The same for each part of a step besides forward and backward, such as its traffic."""
_NOISE = 0.02
_MOST_MEASUREMENTS = 200


class Correction:
    """For one recipe on one hardware. All ranks take rank 0's measurements, so that they rank layouts alike."""

    def __init__(self, recipe: Recipe, forecaster: Forecaster) -> None:
        hardware, self._model = forecaster.hardware, printable(recipe.model.name)
        self._hardware, self._known = measurements_on(hardware.name, hardware.device, forecaster.probed.stats.dtype)
        self._rates = hardware.narrow_flops, hardware.bandwidth
        comparable = (each for each in self._known if each.rates == self._rates)
        self._timed = [each for each in comparable if each.measured_seconds][:_MOST_MEASUREMENTS]
        work = recipe.model, recipe.train.objective, recipe.objective_settings, recipe.generate, recipe.optimizer.name
        self._workload = hashlib.sha256(repr((work, forecaster.probed.rows)).encode()).hexdigest()

    @cached_property
    def _weights(self) -> np.ndarray:
        errors = [log((each.measured_seconds or 0) / each.estimated_seconds) for each in self._timed]
        covariances = np.array([[_covariance(one, other) for other in self._timed] for one in self._timed])
        return np.linalg.solve(covariances + _NOISE**2 * np.eye(len(errors)), errors)

    @property
    def count(self) -> int:
        return len(self._timed)

    def applied_to(self, forecasts: Sequence[Forecast]) -> list[Forecast]:
        """Return them corrected, the fastest first."""
        return sorted(map(self._corrected, forecasts), key=lambda each: each.step_seconds)

    def _corrected(self, forecast: Forecast) -> Forecast:
        if not self._timed:
            return forecast
        own = self.measurement(forecast, None)
        factor = exp(self._weights @ [_covariance(own, other) for other in self._timed])
        return forecast._replace(seconds=Seconds(*(factor * part for part in forecast.seconds)), correction=factor)

    def measurement(self, uncorrected: Forecast, seconds: float | None) -> Measurement:
        total = uncorrected.step_seconds
        return Measurement(
            hardware=self._hardware,
            rates=self._rates,
            model=self._model,
            workload=self._workload,
            layout=format_layout(uncorrected.layout),
            mesh=repr(mesh_key(uncorrected.layout)),
            shares={name: part / total for name, part in uncorrected.seconds._asdict().items() if name != "computing"},
            estimated_seconds=total,
            measured_seconds=seconds,
        )

    def describe(self, best: Forecast) -> Iterator[str]:
        if self._timed:
            own = sum(each.workload == self._workload for each in self._timed)
            yield (
                f"Estimated times are corrected by {self.count} earlier measurement(s) on this hardware, {own} of them "
                f"of this recipe: the first layout's by {best.correction - 1:+.0%}. `plait cache` lists them."
            )

    def warnings(self, best: Forecast) -> Iterator[str]:
        run = self._workload, format_layout(best.layout), None
        if any((each.workload, each.layout, each.measured_seconds) == run for each in self._known):
            yield "The first layout ran out of memory when it was last tried on this hardware."


def _covariance(one: Measurement, other: Measurement) -> float:
    """Fixed costs are most of a short step and nothing in a long one, so steps of a like duration err alike."""
    is_same_work = one.workload == other.workload
    return (
        _HARDWARE**2
        + _DURATION**2 * exp(-(log(one.estimated_seconds / other.estimated_seconds) ** 2) / 2)
        + _WORKLOAD**2 * is_same_work
        + _MESH**2 * (one.mesh == other.mesh)
        + _RUN**2 * (is_same_work and one.layout == other.layout)
        + _PART**2 * sum(share * other.shares.get(name, 0) for name, share in one.shares.items())
    )

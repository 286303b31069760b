"""Logs to Weights & Biases. Its history can only grow, so the run's folder remembers what was sent."""

import json
import logging
import os
from collections.abc import Mapping
from itertools import islice
from math import isclose
from secrets import token_hex
from typing import Any

import wandb

from plait.config.recipe import Recipe
from plait.training.callbacks import Callback, RunState
from plait.training.monitor.metrics import curve_name, curve_values, read_metrics
from plait.training.monitor.redaction import redact_recipe
from plait.training.monitor.samples import PROMPT_NUMBER, PromptSamples
from plait.training.run.folder import RunFolder

log = logging.getLogger("plait")

_SECONDS_TO_UPLOAD = 120
"""How long the end of a run waits for uploads. W&B alone would wait for ever for a network that is down."""
_TABLE_ROWS = 1000
_TOLERANCES = {"lr": 1e-9, "loss": 1e-2}
"""Within these, a repeated step counts as the one that was sent. Another layout or GPU rounds differently."""
_PRIVACY_SETTINGS: dict[str, Any] = {
    "console": "off",
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_git": True,
    "save_code": False,
}
"""W&B would upload the command line, with any secret on it, and the folders, the git remote and the script."""


class WandbLogger(Callback):
    def __init__(self, folder: RunFolder, recipe: Recipe) -> None:
        self._folder, self._recipe = folder, recipe
        self._id_file, self._sent_file = folder.wandb / "plait-id.txt", folder.wandb / "plait-sent.jsonl"
        self._samples = PromptSamples(folder.samples, recipe.model_dump())

    def on_start(self, run: RunState) -> None:
        folder, steps = self._folder, run.total_steps
        folder.wandb.mkdir(exist_ok=True)
        self._sent = {line["step"]: line for line in read_metrics(self._sent_file)}
        if not self._id_file.exists():
            self._use_run_id(os.environ.get("WANDB_RUN_ID") or token_hex(8))
        elif max(self._sent, default=0) > steps:
            self._abandon_run(steps + 1)
        elif changed := next(filter(self._contradicts, read_metrics(folder.metrics)), None):  # in a start without W&B
            self._abandon_run(changed["step"])
        self._connect()

    def on_baseline(self, run: RunState, metrics: dict[str, Any]) -> None:
        self._send_baseline()

    def on_step(self, run: RunState, metrics: dict[str, Any]) -> None:
        if metrics["step"] not in self._sent:
            self._send(metrics)
        elif self._contradicts(metrics):
            self._run.finish()
            self._abandon_run(metrics["step"])
            self._connect()

    def on_end(self, run: RunState, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))

    def _contradicts(self, metrics: Mapping[str, Any]) -> bool:
        sent = self._sent.get(metrics["step"], metrics)
        return not all(isclose(sent[key], metrics[key], rel_tol=tolerance) for key, tolerance in _TOLERANCES.items())

    def _connect(self) -> None:
        """Opens the W&B run, and sends it the steps of `metrics.jsonl` that it lacks."""
        self._run = wandb.init(
            id=self._id_file.read_text().strip(),
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", "plait"),
            name=os.environ.get("WANDB_NAME", self._folder.path.name),
            dir=self._folder.path,
            reinit="create_new",  # the user's script may have a run of its own
            settings=wandb.Settings(finish_timeout=_SECONDS_TO_UPLOAD, **_PRIVACY_SETTINGS),
        )
        self._run.config.update(redact_recipe(self._recipe.model_dump(mode="json")), allow_val_change=True)
        if self._run.resumed:  # the server knows best: a kill may have come before an upload
            expected = self._run.step
            self._sent = {step: line for step, line in self._sent.items() if step < expected}
        self._send_baseline()
        for metrics in read_metrics(self._folder.metrics):
            if metrics["step"] not in self._sent:
                self._send(metrics)

    def _send_baseline(self) -> None:
        if not self._sent and (baseline := self._folder.read_baseline()):
            self._log(baseline)

    def _log(self, metrics: Mapping[str, Any]) -> None:
        step, values = metrics["step"], curve_values(metrics)
        table = {"samples": self._table_until(step)} if self._samples.count(step) else {}
        self._run.log({curve_name(key): value for key, value in values.items()} | table, step=step, commit=True)

    def _table_until(self, last: int) -> Any:
        """W&B shows a run's latest table, so each has the earlier evaluations' samples too."""
        samples = (own for step in reversed(self._samples.steps()) if step <= last for own in self._samples.of(step))
        rows = [[own.step, own.number, own.prompt, own.completion] for own in islice(samples, _TABLE_ROWS)]
        return wandb.Table(["step", PROMPT_NUMBER, "prompt", "completion"], rows)

    def _send(self, metrics: Mapping[str, Any]) -> None:
        if metrics["step"] == 1 and self._samples.count(0) and not self._folder.baseline.exists():
            self._log({"step": 0})
        self._log(metrics)
        with self._sent_file.open("a") as file:
            # The line break comes first, so that a line that a kill has torn spoils no other.
            file.write("\n" + json.dumps({key: metrics[key] for key in ("step", *_TOLERANCES)}))

    def _abandon_run(self, step: int) -> None:
        log.warning("W&B holds a step %d that this run no longer has, so its curves move to a new W&B run.", step)
        self._use_run_id(token_hex(8))

    def _use_run_id(self, run_id: str) -> None:
        self._sent = {}
        self._sent_file.unlink(missing_ok=True)
        self._id_file.write_text(run_id)

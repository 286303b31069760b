"""Preparing small data sets, and reading their tokens and labels back."""

import json
from itertools import groupby

from plait.data import workers
from plait.training.api import start_preparation
from plait.training.recipes import read_recipe


def read_rows(model, file, content, *overrides):
    if isinstance(content, list):
        content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return start_preparation(read_recipe({"model.name": model, "data.train": file}, overrides), is_strict=True)[0]


def use_two_workers(monkeypatch):
    """They get every task, where this process would otherwise go on until they have started."""

    def start_and_wait(pool, *arguments):
        start(pool, *arguments)
        pool.has_started.result()

    start = workers.Pool.__init__
    monkeypatch.setattr(workers, "SECONDS_ALONE", 0)
    monkeypatch.setattr(workers, "worker_count", lambda: 2)
    monkeypatch.setattr(workers.Pool, "__init__", start_and_wait)


def dataset_rows(dataset):
    return [row.tolist() for item in range(len(dataset)) for row in dataset.rows(item)]


def targets_of(tokenizer, labels):
    """The text of each run of targets."""
    return [tokenizer.decode(list(run)) for is_target, run in groupby(labels, lambda label: label != -100) if is_target]

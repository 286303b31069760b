"""Two torchrun agents as two machines: in network namespaces joined by a cable, or else on loopback."""

import os
import socket
import subprocess
from contextlib import ExitStack
from typing import NamedTuple

import pytest
import yaml

import plait
from tests.support.marks import quick
from tests.support.runs import (
    TORCHRUN,
    as_words,
    family_of,
    kill_all,
    metrics_of,
    small_run,
    started,
    status_of,
    steps_done,
    wait_until,
)


class Machine(NamedTuple):
    prefix: list[str]
    address: str
    interface: str


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def machines():
    names = [f"plait-{os.getpid()}-{number}" for number in (1, 2)]
    with ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
            for number, name in enumerate(names, 1):
                ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "cable")
                for interface in ("cable", "lo"):
                    ip("-n", name, "link", "set", interface, "up")
            made = [Machine(["ip", "netns", "exec", name], f"192.0.2.{n}", "cable") for n, name in enumerate(names, 1)]
        except (OSError, subprocess.CalledProcessError):
            made = [Machine([], "127.0.0.1", socket.if_indextoname(1))] * 2
        yield made


@pytest.fixture
def settings(gpt2_folder, tmp_path):
    endless = {"train.steps": 10**6, "optimizer.schedule": "constant", "optimizer.lr": 1e-4, "output.save_every": 2}
    return small_run(gpt2_folder, tmp_path) | endless | {"train.precision": "fp64", "layout.zero": 3}


def start_agents(stack, machines, settings, options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"--rdzv-endpoint={machines[0].address}:{free.getsockname()[1]}"
    agents = []
    for number, machine in enumerate(machines):
        torchrun = [*TORCHRUN, endpoint, f"--local-addr={machine.address}", *options(number)]
        command = [*machine.prefix, *torchrun, "-m", "plait", "train", *as_words(settings)]
        agents.append(stack.enter_context(started(command, GLOO_SOCKET_IFNAME=machine.interface, OMP_NUM_THREADS="1")))
    return agents


def data_ranks(run):
    return (run / "recipe.yaml").exists() and yaml.safe_load((run / "recipe.yaml").read_text())["layout"]["data"]


@pytest.mark.parametrize("ending", quick(["killed", "told to stop"]))
def test_an_elastic_job_goes_on_without_a_machine_that_it_has_lost(machines, settings, tmp_path, ending):
    def options(number):
        timing = "last_call_timeout=3,keep_alive_interval=1"
        elastic = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-id=test"]
        return [*elastic, f"--rdzv-conf=is_host={int(number == 0)},{timing}"]

    run = tmp_path / "run"
    with ExitStack() as stack:
        first, second = start_agents(stack, machines, settings, options)
        wait_until(lambda: data_ranks(run) == 2 and steps_done(run) > 5, first)
        kill_all(second) if ending == "killed" else second.terminate()
        wait_until(lambda: data_ranks(run) == 1, first)
        restarted = steps_done(run)
        wait_until(lambda: steps_done(run) > restarted + 3, first)
        family_of(first)[1].terminate()
        said = first.communicate(timeout=60)[1]
    assert (first.returncode, status_of(run)["status"], "Resuming after step" in said) == (0, "stopped", True), said
    alone = plait.train(settings | {"train.steps": steps_done(run), "output.dir": tmp_path / "alone"})
    for key in ("step", "tokens", "loss"):
        expected = [line[key] for line in metrics_of(alone)]
        assert [line[key] for line in metrics_of(run)] == pytest.approx(expected, rel=1e-8)


@pytest.mark.sweep
def test_a_machine_that_falls_silent_ends_the_job(machines, settings, tmp_path):
    """No connection breaks when a machine loses its power, nor when its processes are frozen."""
    run = tmp_path / "run"
    with ExitStack() as stack:
        first, second = start_agents(stack, machines, settings, lambda number: ["--nnodes=2", f"--node-rank={number}"])
        wait_until(lambda: steps_done(run) > 2, first)
        for process in family_of(second):
            process.suspend()
        said = first.communicate(timeout=60)[1]
    assert (first.returncode, said.count("Rank 1 stopped answering")) == (1, 1), said
    assert (status_of(run)["status"], status_of(run)["requeue"]) == ("failed", True)

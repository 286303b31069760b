"""Two torchrun agents as two machines, in network namespaces that a cable joins."""

import os
import subprocess
import time
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from tests.cluster.runs import assert_as_if_unbroken, data_ranks, resumed_after
from tests.support.runs import (
    TORCHRUN,
    as_arguments,
    kill_all,
    process_tree,
    started,
    status_of,
    steps_done,
    wait_until,
)

pytestmark = pytest.mark.cluster

SECONDS_TO_END = 60
"""After a machine has fallen silent. The ranks end within 30, and the rest is for their agents on busy cores."""


class Machine(NamedTuple):
    name: str
    address: str

    def set_cable(self, state):
        ip("-n", self.name, "link", "set", "cable", state)


def ip(*words):
    done = subprocess.run(["ip", *words], capture_output=True, text=True)
    assert done.returncode == 0, f"ip {' '.join(words)}: {done.stderr}"


@pytest.fixture
def machines():
    """Their namespaces have no other link, so nothing that they send can leave them."""
    first, second = both = [Machine(f"plait-{os.getpid()}-{number}", f"192.0.2.{number}") for number in (1, 2)]
    with ExitStack() as stack:
        for machine in both:
            ip("netns", "add", machine.name)
            stack.callback(ip, "netns", "delete", machine.name)
        ip("-n", first.name, "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", second.name)
        for machine in both:
            ip("-n", machine.name, "address", "add", f"{machine.address}/24", "dev", "cable")
            ip("-n", machine.name, "link", "set", "lo", "up")
            machine.set_cable("up")
        yield both


def start_agents(stack, machines, settings, options):
    endpoint = f"--rdzv-endpoint={machines[0].address}:29400"
    agents = []
    for number, machine in enumerate(machines):
        torchrun = [*TORCHRUN, endpoint, f"--local-addr={machine.address}", *options(number)]
        command = [
            "ip",
            "netns",
            "exec",
            machine.name,
            *torchrun,
            "-m",
            "plait",
            "train",
            *as_arguments(settings | {"output.save_every": 2}),
        ]
        agents.append(stack.enter_context(started(command, GLOO_SOCKET_IFNAME="cable", OMP_NUM_THREADS="1")))
    return agents


def fixed(number):
    return ["--nnodes=2", f"--node-rank={number}"]


def test_a_cut_link_ends_both_sides_and_the_run_resumes_once_it_is_back(machines, settings, run):
    with ExitStack() as stack:
        agents = start_agents(stack, machines, settings, fixed)
        wait_until(lambda: steps_done(run) > 5, agents[0])
        machines[1].set_cable("down")
        until = time.monotonic() + SECONDS_TO_END
        first, second = (agent.communicate(timeout=until - time.monotonic())[1] for agent in agents)
    assert [agent.returncode for agent in agents] == [1, 1]
    assert first.count("error: Rank 1 stopped answering") == 1, first
    assert second.count("error: The machine that coordinates this job stopped answering") == 1, second
    status = status_of(run)
    assert (status["status"], status["requeue"], "stopped answering" in status["reason"]) == ("failed", True, True)

    machines[1].set_cable("up")
    settings["train.steps"] = steps_done(run) + 4
    with ExitStack() as stack:
        agents = start_agents(stack, machines, settings, fixed)
        first, second = (agent.communicate(timeout=180)[1] for agent in agents)
    assert [agent.returncode for agent in agents] == [0, 0], first + second
    assert (resumed_after(first), status_of(run)["status"]) == ([status["saved_step"]], "finished")
    assert_as_if_unbroken(run, settings, settings["train.steps"])


@pytest.mark.parametrize("ending", ["killed", "told to stop"])
def test_an_elastic_job_goes_on_without_a_machine_that_it_has_lost(machines, settings, run, ending):
    def options(number):
        timing = "last_call_timeout=3,keep_alive_interval=1"
        elastic = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-id=test"]
        return [*elastic, f"--rdzv-conf=is_host={int(number == 0)},{timing}"]

    with ExitStack() as stack:
        first, second = start_agents(stack, machines, settings, options)
        wait_until(lambda: data_ranks(run) == 2 and steps_done(run) > 5, first)
        kill_all(second) if ending == "killed" else second.terminate()
        wait_until(lambda: data_ranks(run) == 1, first)
        restarted = steps_done(run)
        wait_until(lambda: steps_done(run) > restarted + 3, first)
        process_tree(first)[1].terminate()
        said = first.communicate(timeout=60)[1]
    assert (first.returncode, status_of(run)["status"], "Resuming after step" in said) == (0, "stopped", True), said
    assert_as_if_unbroken(run, settings, steps_done(run))


def test_a_machine_that_falls_silent_ends_the_job(machines, settings, run):
    """No connection breaks when a machine loses its power, nor when its processes are frozen."""
    with ExitStack() as stack:
        first, second = start_agents(stack, machines, settings, fixed)
        wait_until(lambda: steps_done(run) > 2, first)
        for process in process_tree(second):
            process.suspend()
        said = first.communicate(timeout=SECONDS_TO_END)[1]
    assert (first.returncode, said.count("Rank 1 stopped answering")) == (1, 1), said
    assert (status_of(run)["status"], status_of(run)["requeue"]) == ("failed", True)

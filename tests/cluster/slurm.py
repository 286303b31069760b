"""A Slurm cluster of two nodes on this machine.

It lives in namespaces of its own: its network is a loopback that nothing else shares, and all its processes end
with the first.
"""

import os
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.runs import process_tree, started, wait_until

NODES = ("node1", "node2")
GPUS = 8

# The nodes claim the hardware that examples/slurm.sbatch asks for. Their GPUs are only names.
SLURM_CONF = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/head.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/head.log
SlurmdLogFile={folder}/%n.log
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=4000
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
GresTypes=gpu
NodeName=node1 Port=6821 CPUs=64 RealMemory=512000 Gres=gpu:{gpus}
NodeName=node2 Port=6822 CPUs=64 RealMemory=512000 Gres=gpu:{gpus}
PartitionName=all Nodes=ALL Default=YES
"""

BOOT = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # or glibc takes the machine to have no IPv4, and resolves no name for Slurm
hostname head
mount --bind hosts /etc/hosts
munged --force --socket="$PWD/munge.socket" --key-file="$PWD/munge.key" --pid-file="$PWD/munge.pid" \
    --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld
slurmd -N node1
slurmd -N node2
touch booted
sleep 3600
"""


@dataclass(frozen=True)
class Slurm:
    process: subprocess.Popen
    environment: dict[str, str]

    def words(self, *words):
        """A command's words for running it on the head node."""
        enter = ["nsenter", f"--target={process_tree(self.process)[1].pid}", "--net", "--mount", "--pid", "--uts"]
        settings = [f"{name}={value}" for name, value in self.environment.items()]
        return [*enter, f"--wd={Path.cwd()}", "env", *settings, *map(str, words)]

    def run(self, *words, check=True):
        done = subprocess.run(self.words(*words), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300)
        assert not (check and done.returncode), done.stderr
        return done

    def job(self, number):
        time.sleep(0.3)  # tests ask in a loop
        fields = self.run("scontrol", "--oneliner", "show", "job", number).stdout.split()
        return dict(field.split("=", 1) for field in fields if "=" in field)


@contextmanager
def running_slurm(folder):
    _configure(folder)
    environment = {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    unshare = ["unshare", "--net", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child", f"--wd={folder}"]
    with started([*unshare, "bash", "-ec", BOOT], **environment) as process:
        wait_until((folder / "booted").exists, process)
        slurm = Slurm(process, environment)
        wait_until(lambda: slurm.run("sinfo", "-h", "-o", "%D %T").stdout.split() == ["2", "idle"], process)
        yield slurm


def _configure(folder):
    for name in ("state", *NODES):
        (folder / name).mkdir()
    for number in range(GPUS):
        (folder / f"gpu{number}").symlink_to(os.devnull)
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, gpus=GPUS))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
    (folder / "hosts").write_text(f"127.0.0.1 localhost head {' '.join(NODES)}\n::ffff:127.0.0.1 ip6-mapped\n")
    (folder / "munge.key").write_bytes(secrets.token_bytes(64))
    (folder / "munge.key").chmod(0o600)

"""A real Slurm, whose controller and nodes are hosts in namespaces. All its files are in one temporary folder."""

import contextlib
import os
import re
import secrets
import shutil
import tempfile
from pathlib import Path

import psutil

from tests.support.hosts import Network, run
from tests.support.runs import ROOT
from tests.support.servers import process_tree, require, running, wait_for

SCRIPT = ROOT / "cluster" / "train.sbatch"
# A requeued job waits for cred_expire, which is 120 s by default and 5 s at least.
SETTINGS = """
ClusterName=test
SlurmctldHost=control({controller})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/control.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
JobRequeue=0
KillOnBadExit=1
NodeName=node1 NodeAddr={nodes[0].address} CPUs=2 Gres=gpu:2
NodeName=node2 NodeAddr={nodes[1].address} CPUs=2 Gres=gpu:2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm:
    """It has two nodes, each with two CPUs and two declared GPUs. A job in the partition `urgent` preempts others."""

    def __enter__(self):
        require(all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])), "Slurm")
        with contextlib.ExitStack() as cleanup:
            self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            self.network = cleanup.enter_context(Network())
            self._controller = self.network.add_host("control")
            self.nodes = [self.network.add_host(name) for name in ("node1", "node2")]
            settings = SETTINGS.format(controller=self._controller.address, folder=self.folder, nodes=self.nodes)
            (self.folder / "slurm.conf").write_text(settings)
            (self.folder / "gres.conf").write_text(f"Name=gpu File={self.folder}/gpu[0-1]\n")
            (self.folder / "gpu0").symlink_to("/dev/null")
            (self.folder / "gpu1").symlink_to("/dev/zero")
            self._in_cluster = ["env", f"SLURM_CONF={self.folder}/slurm.conf"]
            daemons = [(self._controller, self._munge()), (self._controller, ["slurmctld", "-D"])]
            daemons += [(node, ["slurmd", "-D"]) for node in self.nodes]
            for host, command in daemons:
                cleanup.enter_context(running(host.command(*self._in_cluster, *command), self.folder / "daemons.log"))
                wait_for((self.folder / "munge.socket").exists, "munged")
            wait_for(lambda: self.run("sinfo", "-h", "-o", "%T").split() == ["idle"], "the nodes", pause=0.2)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def run(self, *command):
        """Runs one of Slurm's commands, as a user would in this folder."""
        return run(*self._controller.command(*self._in_cluster, *command, folder=os.getcwd()))

    def submit(self, options, *arguments):
        return Job(self, self.run("sbatch", "--parsable", *options.split(), SCRIPT, *arguments).strip())

    def workers(self):
        """The processes of `raytrain` on the nodes."""
        found = []
        for process in (process for node in self.nodes for process in process_tree(node.pid)):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] if process.name() == "raytrain" else []
        return found

    def _munge(self):
        key = self.folder / "munge.key"
        key.touch(0o600)
        key.write_bytes(secrets.token_bytes(128))
        files = [f"--{name}-file={self.folder}/munge.{name}" for name in ("key", "pid", "seed")]
        return ["munged", "--foreground", "--force", f"--socket={self.folder}/munge.socket", *files]


class Job:
    def __init__(self, slurm, number):
        self._slurm = slurm
        self.number = number

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S*)", self._slurm.run("scontrol", "show", "job", self.number))[1]

    def output(self):
        log = Path(f"slurm-{self.number}.out")
        return log.read_text() if log.exists() else ""

    def ending(self):
        """Waits until it has left the queue. Returns its state, its exit status and how often it was requeued."""
        wait_for(lambda: self.number not in self._slurm.run("squeue", "-h", "-o", "%i").split(), "the job", pause=0.3)
        return self["JobState"], int(self["ExitCode"].partition(":")[0]), int(self["Restarts"])

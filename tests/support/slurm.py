"""A real one-node Slurm on loopback, from Debian's packages as `make test-clusters` unpacks them."""

import contextlib
import getpass
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import free_port, wait_until
from tests.support.stack import eventually
from tests.support.stores import TOOLS, serving

_ROOT = TOOLS / "slurm/usr"
CPUS = 4
_SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller}
SlurmdPort={node}
SlurmUser={user}
SlurmdUser={user}
MailProg=/bin/true
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.sock,cred_expire=5
PluginDir={libraries}/slurm-wlm
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus}
PartitionName=requeued Nodes=ALL Default=YES
PartitionName=warned Nodes=ALL GraceTime=120
PartitionName=cancelled Nodes=ALL PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


class Slurm:
    def __init__(self, folder, environment):
        self.folder, self._environment = folder, environment

    def __call__(self, *command, **environment):
        options = {"env": os.environ | self._environment | environment, "cwd": self.folder, "text": True}
        done = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def submit(self, *arguments, **environment):
        return self("sbatch", "--parsable", "--open-mode=append", *arguments, **environment)

    def facts(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", job)))

    def log(self, job):
        path = self.folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def ending(self, job):
        """Wait until the job has left the queue. Returns its state, and how often it was requeued."""
        eventually(lambda: not self("squeue", "--noheader", "--jobs", job), what=lambda: self.log(job))
        return self.facts(job)["JobState"], int(self.facts(job)["Restarts"])

    def preempt(self):
        self.submit("--partition=urgent", f"--ntasks={CPUS}", "--wrap=true")


@contextlib.contextmanager
def running():
    # Not under pytest's folder: munge wants a short path that everyone may enter.
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as servers:
        (folder := Path(name)).chmod(0o755)
        libraries, ports = next(_ROOT.glob("lib/*-linux-gnu")), {"controller": free_port(), "node": free_port()}
        host, user = socket.gethostname().partition(".")[0], getpass.getuser()
        settings = _SETTINGS.format(folder=folder, libraries=libraries, host=host, user=user, cpus=CPUS, **ports)
        (folder / "slurm.conf").write_text(settings)
        (folder / "spool").mkdir()
        environment = {
            "PATH": f"{Path(sys.executable).parent}:{_ROOT}/bin:{_ROOT}/sbin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{libraries}:{libraries}/slurm-wlm",
            "SLURM_CONF": str(folder / "slurm.conf"),
        }
        slurm = Slurm(folder, environment)
        slurm(_ROOT / "sbin/mungekey", "--create", "--keyfile", folder / "munge.key")
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        munged = [_ROOT / "sbin/munged", "-F", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items())]
        servers.enter_context(serving(munged, (folder / "munge.sock").exists, **environment))
        servers.enter_context(serving([_ROOT / "sbin/slurmctld-wlm", "-D"], ports["controller"], **environment))
        node = [_ROOT / "sbin/slurmd-wlm", "-D", "-d", _ROOT / "sbin/slurmstepd-wlm"]
        servers.enter_context(serving(node, ports["node"], **environment))
        wait_until(lambda: "idle" in slurm("sinfo", "--noheader", "--format=%T"))
        try:
            yield slurm
        finally:
            slurm("scancel", "--me")
            eventually(lambda: not slurm("squeue", "--noheader"))

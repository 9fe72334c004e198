"""A real two-node SLURM cluster on loopback, with all of its state in one temporary folder."""

import getpass
import ipaddress
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.launching import environment

PATH = f"{environment()['PATH']}:/usr/sbin"
MISSING = [name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name, path=PATH)]
NODES = ("n1", "n2")
CONF = """\
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr={address} Port={ports[1]} CPUs=16 RealMemory=64000 Gres=gpu:fake:2
NodeName=n2 NodeHostname={host} NodeAddr={address} Port={ports[2]} CPUs=16 RealMemory=64000 Gres=gpu:fake:2
PartitionName=DEFAULT Nodes=n1,n2 DefaultTime=10 PriorityTier=1
PartitionName=requeue Default=YES
PartitionName=grace GraceTime=120
PartitionName=cancel PreemptMode=CANCEL
PartitionName=urgent PriorityTier=2 PreemptMode=OFF
"""
# SLURM hands these files out as GPUs, so jobs ask for and count GPUs as they do anywhere.
GRES = "NodeName={node} Name=gpu Type=fake File={folder}/{node}-gpu[0-1]\n"


def wait_for(condition, explain=str, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)
    return value


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.daemons = []
        foreign = ("SLURM", "SBATCH", "ESPALIER", "CUDA_VISIBLE_DEVICES")
        inherited = {name: value for name, value in environment().items() if not name.startswith(foreign)}
        self.env = inherited | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH}

    def call(self, *command, check=True, **options):
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, **({"env": self.env} | options))
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def field(self, job, name):
        return self.call("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}:")

    def queue(self):
        return self.call("squeue", "--noheader", "--format=%i").split()

    def drain(self, explain):
        """Wait until no job is left."""

        def empty():
            self.hurry()
            return not self.queue()

        wait_for(empty, explain)

    def hurry(self):
        """SLURM holds a requeued job back for two minutes."""
        for line in self.call("squeue", "--noheader", "--states=pending", "--format=%i %r").splitlines():
            if line.endswith("BeginTime"):
                self.call("scontrol", "update", f"job={line.split()[0]}", "StartTime=now+1")
                time.sleep(1.5)

    def preempt(self):
        self.call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")

    def clear(self):
        self.call("scancel", f"--user={getpass.getuser()}")
        wait_for(lambda: not self.queue(), self.logs, seconds=60)

    def logs(self):
        return "\n".join(path.read_text()[-2000:] for path in sorted(self.folder.glob("*.log")))

    def processes(self):
        """The daemons and the jobs. SLURM detaches the latter, so they are known by this cluster's own config."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process.environ().get("SLURM_CONF") == self.env["SLURM_CONF"]
                if ours and process.pid != os.getpid():
                    found.append(process)
        return found

    def start(self):
        self._configure()
        files = [f"--{name}-file={self.folder}/munge.{name}" for name in ("key", "log", "pid", "seed")]
        self._spawn("munged", "--foreground", f"--socket={self.folder}/munge.socket", *files)
        wait_for((self.folder / "munge.socket").exists, self.logs, seconds=30)
        self._spawn("slurmctld", "-D")
        for node in NODES:
            self._spawn("slurmd", "-D", "-N", node)
        idle = ("sinfo", "--noheader", "--partition=urgent", "--states=idle", "--responding", "--format=%D")
        wait_for(lambda: self.call(*idle, check=False) == "2", self.logs, seconds=60)

    def stop(self):
        for daemon in self.daemons:
            daemon.kill()
            daemon.wait()
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()

    def _configure(self):
        host = socket.gethostname()
        address = socket.gethostbyname(host)  # the one address that SLURM can be told to listen on
        assert ipaddress.ip_address(address).is_loopback, f"Map {host} to 127.0.0.1 in /etc/hosts, not to {address}."
        with ExitStack() as held:
            ports = [held.enter_context(socket.create_server((address, 0))).getsockname()[1] for _ in range(3)]
        self.folder.chmod(0o711)  # munged wants its socket reachable
        (self.folder / "munge.key").touch(0o600)
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        values = {"host": host.split(".")[0], "address": address, "ports": ports, "user": getpass.getuser()}
        (self.folder / "slurm.conf").write_text(CONF.format(folder=self.folder, **values))
        (self.folder / "gres.conf").write_text("".join(GRES.format(folder=self.folder, node=node) for node in NODES))
        for node in NODES:
            for index in range(2):
                (self.folder / f"{node}-gpu{index}").symlink_to(os.devnull)

    def _spawn(self, *command):
        with open(self.folder / "daemons.log", "a") as log:
            self.daemons.append(subprocess.Popen(command, env=self.env, stdout=log, stderr=log, cwd=self.folder))


@contextmanager
def running_cluster():
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:  # short, as it holds sockets
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()

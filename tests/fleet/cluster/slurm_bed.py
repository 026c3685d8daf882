"""Real Slurm on the test bed. Slurm's names for the hosts n1, n2 and n3 are gpu1, gpu2 and gpu3."""

import os
import shutil
import sys
from pathlib import Path

from tests.bed import Bed
from tests.support import ROOT, need, need_program, wait_until

NOBODY = 65534


class SlurmBed(Bed):
    """Each node has two cores, and two devices that Slurm takes for GPUs. The daemons end with the hosts."""

    def __init__(self):
        need_program("slurmctld", "slurmd", "sbatch", "munged", "setpriv")
        need(Path("/etc/slurm").is_dir(), "needs /etc/slurm, to mount its own settings on")
        super().__init__(3)
        self.etc, self.work = self.folder / "slurm", self.folder / "work"

    def start(self):
        self.etc.mkdir()
        self.work.mkdir()
        self.work.chmod(0o777)
        self.folder.chmod(0o755)
        for script in ROOT.glob("playbooks/deploy/slurm-*.sh"):
            shutil.copy(script, self.etc)
        (self.etc / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but detection fails here
        (self.etc / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        self._write_settings({})
        for host in self.hosts:
            self.path(host, self.folder / "local/tmp").chmod(0o1777)
            self._show_python(host)
            script = """mount --bind "$0/slurm" /etc/slurm; mkdir /run/munge /run/slurm; cd /run/munge
                install -m 400 "$0/munge.key" key
                munged --key-file=$PWD/key --log-file=$PWD/log --seed-file=$PWD/seed
                [ $1 != n1 ] || slurmctld -c
                slurmd -N gpu${1#n}"""
            self.run(host, ["sh", "-ec", script, self.folder, host])
        wait_until(lambda: [state for state, _ in self.states()] == ["idle"] * 3, what="Slurm's nodes")
        return self

    def _show_python(self, host):
        """Python may lie in root's home. This host then sees there an open folder with Python alone."""
        needed = {Path(each).resolve() for each in (sys.base_prefix, sys.prefix, ROOT)}
        closed = {each for path in needed for each in path.parents if not each.stat().st_mode & 0o001}
        for folder in sorted(closed)[:1]:
            inside = sorted(path.relative_to(folder) for path in needed if path.is_relative_to(folder))
            script = """mkdir /run/view; mount -t tmpfs -o mode=755 view /run/view
                for path; do mkdir -p "/run/view/$path"; mount --bind "$0/$path" "/run/view/$path"; done
                mount --rbind /run/view "$0" """
            self.run(host, ["sh", "-ec", script, folder, *inside])

    def configure(self, **settings):
        self._write_settings(settings)
        self.run("n1", ["scontrol", "reconfigure"])

    def _write_settings(self, more):
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": "n1",
            "SlurmUser": "root",
            "StateSaveLocation": "/run/slurm/state",
            "SlurmdSpoolDir": "/run/slurm/spool",
            "SlurmctldLogFile": self.folder / "slurmctld.log",
            "SlurmdLogFile": self.folder / "%n.log",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/affinity",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_Core",
            "GresTypes": "gpu",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "batch_sched_delay=0,nohold_on_prolog_fail",
            "MailProg": "/bin/true",
            "ReturnToService": 2,
            **more,
        }
        lines = [f"{key}={value}" for key, value in settings.items()]
        lines += ["NodeName=gpu[1-3] NodeHostname=n[1-3] NodeAddr=n[1-3] CoresPerSocket=2 Gres=gpu:2"]
        lines += ["PartitionName=all Nodes=ALL Default=YES State=UP"]
        (self.etc / "slurm.conf").write_text("\n".join(lines) + "\n")

    def states(self):
        """Each node's state, and the reason for it."""
        lines = self.run("n1", ["sinfo", "-hN", "--format=%T|%E"], expect=None).stdout.splitlines()
        return [tuple(line.split("|", 1)) for line in lines]

    def user(self, uid=0):
        """The words and the environment to run a command as that user, with a home of its own."""
        home = self.work / str(uid)
        home.mkdir(exist_ok=True)
        os.chown(home, uid, uid)
        env = {
            "HOME": home,
            "CLUSTERCTL_HOME": None,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        env["CLUSTERCTL_RUNTIME_DIR"] = self.folder / f"local/tmp/run-{uid}"
        return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"], {"env": env, "cwd": home}

    def sbatch(self, *args, uid=0):
        words, options = self.user(uid)
        argv = [*words, "sbatch", "--parsable", f"--output={self.work}/%j.log", *args]
        return self.run("n1", argv, **options).stdout.strip()

    def log(self, job):
        path = self.work / f"{job}.log"
        return path.read_text() if path.exists() else ""

    def finish(self, job):
        """The job's state and log, once it has left the queue."""

        def state():
            word = self.run("n1", ["squeue", "-h", "--states=all", "-j", job, "--format=%T"]).stdout.strip()
            return None if word in ("PENDING", "RUNNING", "COMPLETING") else word

        return wait_until(state, 240, f"job {job}"), self.log(job)

    def leftovers(self):
        """Processes, shared memory, node folders, empty run folders and tokens."""
        daemons = ("slurmctld", "slurmscriptd", "slurmd", "munged")
        found = [
            each.command for host in self.hosts for each in self.processes(host) if each.name not in daemons
        ]
        for host in self.hosts:
            found += self.path(host, "/dev/shm").iterdir()
            found += self.path(host, self.folder / "local/tmp").glob("*/*")
        found += [
            path
            for path in self.work.glob("*/.local/state/clusterctl/hosts/*/runs/*")
            if not any(each.is_file() for each in path.rglob("*"))
        ]
        return found + [path for name in ("tokens", "cluster.json") for path in self.work.rglob(name)]

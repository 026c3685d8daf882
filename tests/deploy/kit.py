"""Small releases, C libraries and playbooks for the tests of build and rollout."""

import json
import os
import subprocess
import uuid
from pathlib import Path

from tests.support import CLUSTERCTL, need_program


def tree(root, files):
    """A value is a file's content, or a Path for a link."""
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def content(root, but=("env.sh",)):
    """What `tree` was given, as bytes and Paths."""
    return {
        str(path.relative_to(root)): path.readlink() if path.is_symlink() else path.read_bytes()
        for path in root.rglob("*")
        if (path.is_symlink() or path.is_file()) and str(path.relative_to(root)) not in but
    }


def library(path, code, *flags, language="c"):
    need_program("cc")
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-o", path, "-x", language, "-", "-x", "none", *flags]
    subprocess.run(command, input=code, text=True, check=True)
    return path


class Site:
    """One destination on the hosts of a bed, and playbooks that roll out to it."""

    def __init__(self, bed, folder, hosts=("n1", "n2", "n3")):
        self.bed, self.folder, self.hosts = bed, folder, list(hosts)
        self.into = bed.private / f"ops {uuid.uuid4().hex[:8]}"
        folder.mkdir(exist_ok=True)

    def playbook(self, *steps, **keys):
        path = self.folder / "playbook.yaml"
        path.write_text(json.dumps({"hosts": self.hosts, **keys, "steps": steps}, default=str, indent=1))
        return path

    def step(self, version, **keys):
        """A rollout of the folder `version`, which is made here unless the test has made it."""
        if not (self.folder / version).exists():
            tree(self.folder / version, {"version": version, "data/twice": version * 2})
        return {"name": "ship", "rollout": {"from": version, "into": self.into, **keys}}

    def apply(self, *steps, expect=0, **keys):
        return self.bed.clusterctl_json("apply", self.playbook(*steps, **keys), expect=expect)["steps"]

    def ship(self, version, expect=0, **keys):
        return self.apply(self.step(version, **keys), expect=expect)[0]

    def ship_each(self, *steps):
        """Several rollouts, of which some fail, in one apply: starting one costs more than they do."""
        return self.apply(*(step | {"keep_going": True} for step in steps), expect=1)

    def holds(self, version):
        """A step that fails unless every host has this version, or for None no `current` at all."""
        test = f'[ "$(cat "$INTO/current/version")" = {version} ]' if version else '[ ! -L "$INTO/current" ]'
        return {"name": "look", "env": {"INTO": self.into}, "shell": test}

    def start(self, *steps, **keys):
        argv = [*CLUSTERCTL, "apply", self.playbook(*steps, **keys), "--json"]
        return self.bed.popen("n1", argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)

    def rollout(self, command, *args, **options):
        return self.bed.clusterctl_json(
            "rollout", command, self.into, "--hosts", ",".join(self.hosts), *args, **options
        )

    def gate(self, script, name="check", **keys):
        """A step whose script has $host and $version, and runs in the test's folder."""
        start = 'host=$(hostname); version=$(cat "$INTO/current/version")\n'
        return {"name": name, "cwd": self.folder, "env": {"INTO": self.into}, "shell": start + script, **keys}

    def path(self, host, relative=""):
        return self.bed.path(host, self.into / relative)

    def versions(self):
        paths = [self.path(host, "current/version") for host in self.hosts]
        return [path.read_text() if os.path.lexists(path.parent) else None for path in paths]

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []


def column(step, key):
    return [each[key] for each in step["deployments"]]

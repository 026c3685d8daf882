"""`exec` of a no-op on eight hosts, as a whole command, beside clush over ssh."""

import shutil

from tests.bed import Bed
from tests.benchmarks.measure import interleaved, report, timed
from tests.support import ROOT


def main():
    clush = shutil.which("clush") or ROOT / ".venv-peers/bin/clush"
    with Bed(8) as bed:
        bed.up().start_sshd()
        contenders = {
            "clusterctl": timed(lambda: bed.clusterctl("exec", "--", "/bin/true")),
            "clush": timed(lambda: bed.run("n1", [clush, "-bS", "-w", "n[1-8]", "/bin/true"])),
        }
        report("a no-op on eight hosts", interleaved(contenders, 11), {"clush": 0.8})


if __name__ == "__main__":
    main()

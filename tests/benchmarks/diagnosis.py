"""Simulated: 1,024 hosts with 2% noise, 1 to 20 of them slow. Our rounds beside the twice-the-median rule."""

import sys

from tests.diagnose.simulation import blame_trials, drift_trials, mixed_trials, small_trials


def main(trials=120):
    for losses in ((0.15, 0.6), (0.15, 0.15)):
        print(
            f"simulated, {trials} trials, hosts slowed by "
            + " to ".join(dict.fromkeys(f"{each:.0%}" for each in losses))
        )
        figures = blame_trials(trials, losses)
        for who, name in (("ours", "clusterctl diagnose"), ("rule", "twice the median")):
            found, wrong = figures[who]
            print(
                f"  {name}: {found:.2%} found in three rounds; a healthy host named in {wrong:.1%} of trials"
            )
        met = figures["ours"][0] >= 0.99 and figures["ours"][1] < 0.01
        print(f"  target at least 99% and under 1%: {'met' if met else 'MISSED'}", flush=True)
    right, wrong = mixed_trials(trials)
    print(f"simulated, {trials} trials, 64 leaves with slow hosts, NICs and uplinks mixed")
    print(f"  {right:.2%} named as the right kind in five rounds")
    print(f"  a healthy part confirmed in {wrong:.1%} of trials")
    print(f"  target at least 99% and under 1%: {'met' if right >= 0.99 and wrong < 0.01 else 'MISSED'}")
    print(f"simulated, {5 * trials} clusters of 2 to 24 hosts: those in which a healthy part is confirmed")
    for known in (True, False):
        counts = small_trials(range(5 * trials), known)
        print(
            f"  fabric {'known' if known else 'unknown'}: {counts['alone']} where it is the only working "
            f"host of its leaf, and {counts['other']} others"
        )
    counts = drift_trials(range(5 * trials))
    print(f"simulated, {5 * trials} clusters of 4 to 16 hosts whose speed changes, half with a slow host")
    print(f"  a healthy part confirmed in {counts['wrong']}, and the slow host missed in {counts['missed']}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

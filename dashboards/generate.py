"""Write the Grafana dashboards: `python generate.py [FOLDER]`, with grafana-foundation-sdk 0.0.21."""

import json
import sys
from pathlib import Path

from grafana_foundation_sdk.models.dashboard import VariableSort
from panels import AGE, BANDWIDTH, board, by_size, figure, filter_by, heat_map, listing, over_time, pick

CELL = "playbook, group, step, matrix, hosts"
NAMING = ("playbook", "group", "step", "matrix", "hosts", "collective", "tool", "device")
RESULT_LEGEND = "{{step}} {{matrix}} {{hosts}} ({{tool}}, {{device}})"


def series(name, *matchers):
    return f"clusterctl_{name}{{" + ", ".join(('instance="$instance"', *matchers)) + "}"


def chosen(*labels):
    return ", ".join(f'{label}=~"${label}"' for label in labels)


def result(name, *matchers):
    """A collective's metric, for the measurements in which a chosen host took part."""
    own = series(f"collective_{name}", chosen("playbook", "step", "collective"), *matchers)
    return f"({own} and on ({CELL}) {series('collective_host_info', chosen('host'))})"


def named_lines(expr, prefix=""):
    labels = ", ".join(f'"{label}"' for label in (*NAMING, "dtype", "op"))
    joined = f'label_join({expr}, "line", " ", {labels})'
    return f'label_replace({joined}, "line", "{prefix} $1", "line", "(.*)")' if prefix else joined


def per_host(peak):
    return f"{series('collective_host_info', chosen('host'))} * on ({CELL}) group_left (tool, device) {peak}"


def both_ends(pairs):
    """Each pair is exported once. This gives it a second time, with `host` and `peer` swapped."""
    swapped = pairs
    for to, source in (("was", "host"), ("host", "peer"), ("peer", "was")):
        swapped = f'label_join({swapped}, "{to}", "", "{source}")'
    return f"{pairs} or {swapped}"


def bandwidth():
    known = "collective_timestamp_seconds"
    sized = 'size_bytes!="0"'  # some sweeps start there, and a logarithmic axis cannot
    bus, latency = (result(name, sized) for name in ("bus_bandwidth_bytes_per_second", "latency_seconds"))
    peak = result("peak_bus_bandwidth_bytes_per_second")
    ceiling = result("ceiling_bytes_per_second")
    baseline, size = 'baseline="$baseline"', 'size_bytes="$size_bytes"'
    curves = (
        named_lines(bus),
        named_lines(result("baseline_bus_bandwidth_bytes_per_second", baseline, sized), "baseline"),
        named_lines(f"0 * {bus} + on ({CELL}) group_left () {ceiling}", "ceiling"),
    )
    sizes = series("collective_latency_seconds", chosen("playbook", "step", "collective"))
    variables = [
        filter_by("playbook", "Playbook", series(known)),
        filter_by("step", "Step", series(known, chosen("playbook"))),
        filter_by("collective", "Collective", series(known, chosen("playbook", "step"))),
        filter_by("host", "Host", series("collective_host_info", chosen("playbook", "step"))),
        pick("size_bytes", "Size (bytes)", sizes, VariableSort.NUMERICAL_DESC),
        pick("baseline", "Baseline", series("collective_baseline_ratio")),
    ]
    valid, invalid = (result("verdict", f'verdict="{each}"') for each in ("valid", "invalid"))
    missed = series("step_expectations", chosen("playbook", "step"), 'outcome="missed"')
    age = f"time() - {result('timestamp_seconds')}"
    panels = [
        figure("Valid results", "Of the newest result of each step.", f"sum({valid})"),
        figure("Invalid results", "An invalid result has no bandwidth.", f"sum({invalid})", red_from=1),
        figure("Missed expectations", "Of the steps that have `expect`.", f"sum({missed})", red_from=1),
        figure("Oldest measurement", "A figure stays until the next one.", f"max({age})", AGE, 3 * 3600),
        by_size(
            "Bus bandwidth by size", "Dashed: the baseline and the ceiling.", BANDWIDTH, " or ".join(curves)
        ),
        by_size("Latency by size", "One operation.", "s", named_lines(latency), True),
        over_time(
            "Bus bandwidth at $size_bytes bytes",
            "A gap is an invalid or failed measurement.",
            BANDWIDTH,
            {
                result("bus_bandwidth_bytes_per_second", size): RESULT_LEGEND,
                result(
                    "baseline_bus_bandwidth_bytes_per_second", size, baseline
                ): f"baseline {RESULT_LEGEND}",
                ceiling: f"ceiling {RESULT_LEGEND}",
            },
        ),
        over_time(
            "Algorithm bandwidth at $size_bytes bytes",
            "Message size divided by time.",
            BANDWIDTH,
            {result("algorithm_bandwidth_bytes_per_second", size): RESULT_LEGEND},
        ),
        over_time(
            "Against the baseline",
            "At the largest size that both have.",
            "percentunit",
            {result("baseline_ratio", baseline): RESULT_LEGEND},
            width=8,
        ),
        over_time(
            "Against the ceiling",
            "The peak, as a share of what the links allow. Host memory has no ceiling.",
            "percentunit",
            {f"{peak} / {ceiling}": RESULT_LEGEND},
            width=8,
        ),
        over_time(
            "Peak bus bandwidth by host",
            "Each host shows the figure of the whole job in which it took part.",
            BANDWIDTH,
            {per_host(peak): "{{host}}: " + RESULT_LEGEND},
            width=8,
        ),
        listing(
            "Results",
            "The newest of each step, with its verdict.",
            f"({result('verdict')} == 1) * on ({CELL}) group_left () ({age})",
            (*NAMING, "verdict"),
            "age",
            AGE,
            width=24,
        ),
    ]
    about = "Collective bandwidth by size and over time, against the baseline and the ceiling."
    return board("clusterctl-bandwidth", "clusterctl: collective bandwidth", about, variables, panels)


def fleet():
    def of_hosts(name, *matchers):
        return series(name, chosen("host"), *matchers)

    def of_playbooks(name, *matchers):
        return series(name, chosen("playbook"), *matchers)

    def by_host(name):
        return f"sort_desc(sum by (playbook, host) ({both_ends(of_playbooks(name))}))"

    variables = [
        filter_by(
            "host", "Host", '{__name__=~"clusterctl_host_info|clusterctl_host_up", instance="$instance"}'
        ),
        filter_by("playbook", "Playbook", series("run_status")),
    ]
    topology = of_hosts("topology_info")
    errors = of_hosts("topology_lint_findings", 'severity="error"')
    confirmed = of_playbooks("diagnosis_suspects", 'confirmed="true"')
    pairs = of_playbooks("diagnosis_pair_bus_bandwidth_bytes_per_second")
    changes = f"count by (host) (last_over_time({topology}[$__range]))"
    alone = of_playbooks("collective_peak_bus_bandwidth_bytes_per_second", r'hosts!~".*[,\\[].*"')
    facts = (
        f"{of_hosts('host_info')} * on (host) group_left () (time() - {of_hosts('host_timestamp_seconds')})"
    )
    since_read = f"time() - {of_hosts('health_timestamp_seconds')}"
    failed, unknown = (of_hosts("health_status", f'status="{each}"') for each in ("failed", "unknown"))
    ended = f"time() - {of_playbooks('run_timestamp_seconds')}"
    panels = [
        figure("Hosts", "That a stored run has reached.", f"count({of_hosts('host_info')})"),
        figure("Topologies", "Like hosts share one.", f"count(count by (fingerprint) ({topology}))"),
        figure("Lint errors", "In the hosts' topologies.", f"sum({errors})", red_from=1),
        figure("Confirmed suspects", "Of the newest diagnoses.", f"sum({confirmed})", red_from=1),
        figure(
            "Down", "Members that did not answer the last run.", f"sum(1 - {of_hosts('host_up')})", red_from=1
        ),
        figure("Drained", "Hosts that are out of `all`.", f"sum({of_hosts('host_drained')})"),
        figure("Failed health", "Hosts with a hardware fault.", f"sum({failed})", red_from=1),
        figure("Unknown health", "Hosts that could not be read.", f"sum({unknown})", red_from=1),
        listing(
            "Hardware faults",
            "With the least repair that works. `clusterctl health` gives the messages.",
            f"{of_hosts('health_finding')} * on (host) group_left () ({since_read})",
            ("host", "device", "check", "severity", "action"),
            "age",
            AGE,
        ),
        over_time(
            "Health checks",
            "How many devices give each result. `unread` is not healthy.",
            "none",
            {f"count by (check, status) ({of_hosts('health_check')})": "{{check}} {{status}}"},
        ),
        listing(
            "Cabling",
            "What `clusterctl fabric lint` found.",
            of_playbooks("fabric_fault"),
            ("rule", "severity", "parts"),
            "found",
        ),
        over_time(
            "Outputs",
            "The numbers that steps wrote to their output file, such as a disk test's.",
            "none",
            {of_hosts("step_output", chosen("playbook")): "{{step}} {{output}} {{host}}"},
        ),
        over_time(
            "Each host alone",
            "Peak bus bandwidth of single-host benchmarks, such as the health playbook's.",
            BANDWIDTH,
            {per_host(alone): RESULT_LEGEND},
        ),
        heat_map(
            "Pairs",
            "Bus bandwidth in the newest diagnosis. Blank: not tried, or failed.",
            BANDWIDTH,
            f"min by (host, peer) ({both_ends(pairs)})",
            "host",
            "peer",
        ),
        listing(
            "Suspects",
            "What `clusterctl diagnose` blames.",
            of_playbooks("diagnosis_suspect_slowdown_ratio"),
            ("playbook", "kind", "hosts", "part", "confirmed"),
            "bandwidth lost",
            "percentunit",
        ),
        listing(
            "Failed pairs",
            "How many of each host's pairs gave no valid result.",
            by_host("diagnosis_pair_failed"),
            ("playbook", "host"),
            "failed pairs",
            width=6,
        ),
        listing(
            "Unexplained pairs",
            "How many of each host's pairs are slow with no part to blame.",
            by_host("diagnosis_pair_unexplained"),
            ("playbook", "host"),
            "slow pairs",
            width=6,
        ),
        over_time(
            "Hosts by topology",
            "A new line is a host that has changed. `clusterctl topo diff` says how.",
            "none",
            {f"count by (fingerprint) ({topology})": "{{fingerprint}}"},
            width=8,
        ),
        listing(
            "Topology drift",
            "Each host's fingerprint now, and how many others it had in the time range.",
            f"sort_desc({topology} * on (host) group_left () {changes} - 1)",
            ("host", "fingerprint"),
            "changes",
            width=8,
        ),
        listing(
            "Lint findings",
            "`clusterctl topo lint` on the host gives the messages.",
            of_hosts("topology_lint_rule_findings"),
            ("host", "severity", "rule"),
            "findings",
            width=8,
        ),
        listing(
            "Hosts",
            "As the last run found them.",
            facts,
            ("host", "accelerator", "driver", "kernel", "glibc"),
            "last reached",
            AGE,
        ),
        listing(
            "Runs",
            "The newest of each playbook.",
            f"({of_playbooks('run_status')} == 1) * on (playbook, kind) group_left () ({ended})",
            ("playbook", "kind", "status"),
            "age",
            AGE,
        ),
    ]
    about = "Hosts, their health, pairs, suspects, cabling and topology drift."
    return board("clusterctl-fleet", "clusterctl: fleet health", about, variables, panels)


def rollout():
    def placed(name, *matchers):
        return series(f"rollout_{name}", chosen("artifact", "into", "host"), *matchers)

    known = "rollout_timestamp_seconds"
    variables = [
        filter_by("artifact", "Artifact", series(known)),
        filter_by("into", "Destination", series(known, chosen("artifact"))),
        filter_by("host", "Host", series(known, chosen("artifact", "into"))),
    ]
    live, failed = (
        placed("state", each) for each in ('state="live"', 'state=~"failed|rolled_back|unrestored"')
    )
    failed = f"{failed} * ignoring (state) group_left () (1 - {placed('undone')})"
    releases = placed("release_info")
    place = "on (artifact, into, host) group_left"
    age = f"time() - {placed('timestamp_seconds')}"
    hits, seconds = (
        series(f"build_{each}", chosen("artifact")) for each in ("cache_hit", "duration_seconds")
    )
    panels = [
        figure("Live", "Hosts on which the newest rollout succeeded.", f"sum({live})"),
        figure(
            "Failed",
            "Hosts on which it did not, unless `rollout undo` followed.",
            f"sum({failed})",
            red_from=1,
        ),
        figure(
            "Drifted", "Hosts that are not on the wanted release.", f"sum({placed('drifted')})", red_from=1
        ),
        figure("Cache hits", "Of the newest build for each platform.", f"avg({hits})", "percentunit"),
        listing(
            "Release on each host",
            "As the newest rollout left it. `clusterctl rollout status` asks the hosts themselves.",
            f"({placed('state')} == 1) * {place} (release, wanted, version) {releases} * {place} () ({age})",
            ("artifact", "into", "host", "state", "version", "release", "wanted"),
            "age",
            AGE,
            width=24,
        ),
        over_time(
            "Hosts by release",
            "Each platform has a release of its own.",
            "none",
            {f"count by (artifact, release) ({releases})": "{{artifact}} {{release}}"},
        ),
        over_time(
            "Hosts by state",
            "`unrestored` hosts could not be rolled back, and need a person.",
            "none",
            {f"sum by (state) ({placed('state')})": "{{state}}"},
        ),
        over_time("Build time", "For each platform.", "s", {seconds: "{{artifact}} {{platform}}"}, width=8),
        over_time(
            "Step time",
            "Of build and rollout steps, with their soaks and gates.",
            "s",
            {series("step_duration_seconds", 'verb=~"build|rollout"'): "{{playbook}} {{step}} {{matrix}}"},
            width=8,
        ),
        over_time(
            "Bytes sent",
            "By the newest rollout. A host that has the release already gets none.",
            "bytes",
            {f"sum by (artifact) ({placed('sent_bytes')})": "{{artifact}}"},
            width=8,
        ),
    ]
    about = "Which release of each operator pack runs where, and how its builds and rollouts went."
    return board("clusterctl-rollout", "clusterctl: operator rollout", about, variables, panels)


BOARDS = {
    "collective-bandwidth.json": bandwidth,
    "fleet-health.json": fleet,
    "operator-rollout.json": rollout,
}

if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    for name, build in BOARDS.items():
        (folder / name).write_text(json.dumps(build(), indent=2, sort_keys=True) + "\n")

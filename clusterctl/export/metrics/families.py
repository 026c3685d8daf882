"""Every metric's name, labels and meaning, and the sheet on which a scrape gathers their values."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from clusterctl.export.metrics.labels import bounded

BYTES_PER_GB = 1e9

CELL = ("playbook", "group", "step", "matrix", "hosts")
RESULT = (*CELL, "collective", "tool", "device")
ROW = (*RESULT, "size_bytes", "dtype", "op")
BUILD = ("playbook", "artifact", "platform")
ROLLOUT = ("artifact", "into", "host")
PAIR = ("playbook", "host", "peer")


@dataclass(frozen=True, slots=True)
class Family:
    labels: tuple[str, ...]
    help: str


# All are gauges: each is a fact about the newest record of its series, and pruning would unwind a counter.
FAMILIES = {
    "collective_bus_bandwidth_bytes_per_second": Family(ROW, "Bus bandwidth at one message size."),
    "collective_algorithm_bandwidth_bytes_per_second": Family(ROW, "Message size divided by time."),
    "collective_latency_seconds": Family(ROW, "The time of one operation."),
    "collective_peak_bus_bandwidth_bytes_per_second": Family(
        RESULT, "The highest bus bandwidth of any size."
    ),
    "collective_ceiling_bytes_per_second": Family(
        RESULT, "The bus bandwidth that the topology's links allow."
    ),
    "collective_baseline_bus_bandwidth_bytes_per_second": Family(
        (*ROW, "baseline"),
        "Bus bandwidth in a saved baseline of the same tool, device, collective and ranks.",
    ),
    "collective_baseline_ratio": Family(
        (*RESULT, "baseline"), "Bus bandwidth over the baseline's, at the largest size that both have."
    ),
    "collective_verdict": Family((*RESULT, "verdict"), "1 for the result's verdict, and 0 for the others."),
    "collective_ranks": Family(RESULT, "How many ranks the tool reported."),
    "collective_one_rank": Family(
        RESULT, "1 if there is no figure because one rank measures no communication."
    ),
    "collective_timestamp_seconds": Family(RESULT, "When the measurement ended, whatever its verdict."),
    "collective_host_info": Family((*CELL, "host"), "1 for each host that took part in a measurement."),
    "step_status": Family((*CELL, "verb", "status"), "1 for how the step ended, and 0 for the other ways."),
    "step_duration_seconds": Family((*CELL, "verb"), "How long the step took."),
    "step_timestamp_seconds": Family((*CELL, "verb"), "When the step ended."),
    "step_expectations": Family((*CELL, "metric", "outcome"), "How many expectations were met, or missed."),
    "step_host_failed": Family((*CELL, "host"), "1 for each host that a failed step blames."),
    "step_output": Family(
        (*CELL, "host", "output"), "A number that the step gave on a host; of repeats, the median."
    ),
    "step_output_minimum": Family((*CELL, "host", "output"), "The least of a repeated step's numbers."),
    "step_busy": Family((*CELL, "verb"), "1 if the step's last try was refused because its hosts were busy."),
    "run_status": Family(
        ("playbook", "kind", "status"), "1 for how the run ended, and 0 for the other ways."
    ),
    "run_duration_seconds": Family(("playbook", "kind"), "How long the run took."),
    "run_timestamp_seconds": Family(("playbook", "kind"), "When the run ended."),
    "build_duration_seconds": Family(BUILD, "How long the build, or finding it in the cache, took."),
    "build_cache_hit": Family(BUILD, "1 if the artifact came from the cache, and 0 if it was compiled."),
    "rollout_state": Family(
        (*ROLLOUT, "state"), "1 for where the rollout left the host, and 0 for the rest."
    ),
    "rollout_release_info": Family(
        (*ROLLOUT, "release", "wanted", "version"), "The live release, and the wanted one."
    ),
    "rollout_drifted": Family(ROLLOUT, "1 if the live release is not the wanted one."),
    "rollout_undone": Family(ROLLOUT, "1 if the host went back by request, and not because of a failure."),
    "rollout_sent_bytes": Family(ROLLOUT, "Artifact bytes that the rollout sent to the host."),
    "rollout_timestamp_seconds": Family(ROLLOUT, "When the rollout ended."),
    "host_info": Family(("host", "accelerator", "driver", "kernel", "glibc"), "What a host runs."),
    "host_up": Family(("host",), "1 if a member of the cluster answered the last run that asked it."),
    "host_drained": Family(("host",), "1 if the host was drained when the last run started."),
    "health_status": Family(("host", "status"), "1 for the host's health, and 0 for the other states."),
    "health_check": Family(
        ("host", "check", "device", "status"), "1 for how one check came out on one device."
    ),
    "health_finding": Family(
        ("host", "check", "device", "severity", "action"), "1 for a fault, with its repair."
    ),
    "health_timestamp_seconds": Family(("host",), "When the host's health was read."),
    "fabric_fault": Family(("playbook", "rule", "severity", "parts"), "1 for each fault in the cabling."),
    "host_timestamp_seconds": Family(("host",), "When a run last reached the host."),
    "topology_info": Family(
        ("host", "fingerprint"), "A host's topology fingerprint, which like hosts share."
    ),
    "topology_lint_findings": Family(("host", "severity"), "Lint errors, or warnings, in a host's topology."),
    "topology_lint_rule_findings": Family(
        ("host", "severity", "rule"), "The same, for each rule that has any."
    ),
    "diagnosis_pair_bus_bandwidth_bytes_per_second": Family(
        (*PAIR, "collective", "tool", "device"),
        "Bus bandwidth of a pair of hosts: the slowest run of its last round.",
    ),
    "diagnosis_pair_failed": Family(PAIR, "1 if a run of the pair's last round gave no valid result."),
    "diagnosis_pair_unexplained": Family(PAIR, "1 if the pair is slow, and no part could be blamed for it."),
    "diagnosis_suspects": Family(("playbook", "confirmed"), "How many suspects the diagnosis named."),
    "diagnosis_suspect_slowdown_ratio": Family(
        ("playbook", "kind", "hosts", "part", "confirmed"), "The fraction of bandwidth that a suspect loses."
    ),
    "diagnosis_undecided_hosts": Family(("playbook",), "Hosts that were neither cleared nor blamed."),
    "diagnosis_timestamp_seconds": Family(("playbook",), "When the diagnosis ended."),
    "export_omitted": Family(("limit",), "Cells, or sizes, left out to keep the number of series bounded."),
    "version_info": Family(("version",), "The version of clusterctl that exports these."),
}


class Sheet:
    """A prometheus-client collector. A series can be on it only once: a later value replaces an earlier."""

    def __init__(self) -> None:
        self._series: dict[str, dict[tuple[str, ...], float]] = {name: {} for name in FAMILIES}

    def set(self, name: str, labels: Mapping[str, str], value: float | None, scale: float = 1) -> None:
        """Take the labels that the family has. What is not known is left out, never given as zero."""
        if value is not None and math.isfinite(value):
            key = tuple(bounded(labels[label]) for label in FAMILIES[name].labels)
            self._series[name][key] = value if scale == 1 else float(f"{value * scale:.12g}")

    def choose(self, name: str, labels: Mapping[str, str], chosen: str, states: Iterable[str]) -> None:
        """One series for each state, in the family's last label, so that none vanishes on a change."""
        for state in (*states, chosen):
            self.set(name, {**labels, FAMILIES[name].labels[-1]: state}, state == chosen)

    def document(self) -> dict[str, Any]:
        families = [
            {
                "name": family.name,
                "help": family.documentation,
                "samples": [{"labels": each.labels, "value": each.value} for each in family.samples],
            }
            for family in self.collect()
        ]
        return {"metrics": families}

    def collect(self) -> Iterator[Metric]:
        for name, series in self._series.items():
            if series:
                family = FAMILIES[name]
                gauge = GaugeMetricFamily(f"clusterctl_{name}", family.help, labels=family.labels)
                for labels, value in series.items():
                    gauge.add_metric(labels, float(value))
                yield gauge

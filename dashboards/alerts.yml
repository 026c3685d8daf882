# A figure changes only when a run ends, so `for` is of no use against noise: it would see one value twice.
groups:
  - name: clusterctl
    rules:
      - alert: ClusterctlBandwidthRegressed
        expr: clusterctl_collective_baseline_ratio{baseline="default"} < 0.9
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.step }} on {{ $labels.hosts }} is at {{ $value | humanizePercentage }} of its baseline"

      - alert: ClusterctlResultInvalid
        expr: clusterctl_collective_verdict{verdict="invalid"} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.step }} on {{ $labels.hosts }} gave an invalid result"

      - alert: ClusterctlBenchmarkFailed
        expr: |
          clusterctl_step_status{verb="bench", status="failed"} == 1
          unless on (instance, playbook, group, step, matrix, hosts) clusterctl_collective_verdict
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.step }} on {{ $labels.hosts }} failed before it measured anything"

      - alert: ClusterctlExpectationMissed
        expr: clusterctl_step_expectations{outcome="missed"} > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.step }} on {{ $labels.hosts }} missed what it expects of {{ $labels.metric }}"

      # Only for playbooks that are meant to repeat: add yours. Three hours is three rounds of --every 1h.
      - alert: ClusterctlMeasurementStale
        expr: time() - clusterctl_collective_timestamp_seconds{playbook="health"} > 3 * 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.step }} on {{ $labels.hosts }} was last measured {{ $value | humanizeDuration }} ago"

      - alert: ClusterctlRolloutFailed
        expr: |
          sum without (host) (
            clusterctl_rollout_state{state=~"failed|rolled_back|unrestored"}
            unless ignoring (state) clusterctl_rollout_undone == 1
          ) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.artifact }} in {{ $labels.into }} is {{ $labels.state }} on {{ $value }} host(s)"

      # A rollback leaves hosts off the wanted release on purpose, and if a failure caused it the alert above tells.
      - alert: ClusterctlRolloutDrifted
        expr: |
          sum without (host) (clusterctl_rollout_drifted) > 0
          unless on (instance, artifact, into) clusterctl_rollout_state{state="rolled_back"} == 1
        for: 1h # a rollout takes its time
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.artifact }} in {{ $labels.into }} is not the wanted release on {{ $value }} host(s)"

      - alert: ClusterctlTopologyChanged
        expr: count without (fingerprint) (last_over_time(clusterctl_topology_info[1d])) > 1
        labels: {severity: warning}
        annotations:
          summary: "The topology of {{ $labels.host }} has changed in the last day"

      - alert: ClusterctlSuspectConfirmed
        expr: clusterctl_diagnosis_suspect_slowdown_ratio{confirmed="true"}
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.kind }} of {{ $labels.hosts }} loses {{ $value | humanizePercentage }} of its bandwidth"

      - alert: ClusterctlHostDown
        expr: clusterctl_host_up == 0 unless on (instance, host) clusterctl_host_drained == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} did not answer the last run"

      - alert: ClusterctlHardwareFault
        expr: clusterctl_health_finding{severity="error"}
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} {{ $labels.device }} failed the check {{ $labels.check }}; repair: {{ $labels.action }}"

      - alert: ClusterctlHealthUnknown
        expr: clusterctl_health_status{status="unknown"} == 1
        labels: {severity: warning}
        annotations:
          summary: "The health of {{ $labels.host }} could not be read"

      - alert: ClusterctlCablingFault
        expr: clusterctl_fabric_fault{severity="error"}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rule }} at {{ $labels.parts }}"

      - alert: ClusterctlMetricsAbsent
        expr: absent(clusterctl_version_info)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No metrics come from clusterctl, so no other alert can fire"

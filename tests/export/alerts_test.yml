# For `promtool test rules`. Beside each series that must fire is a near miss that must not.
rule_files: [../../dashboards/alerts.yml]
evaluation_interval: 5m

tests:
  - name: benchmarks
    interval: 5m
    input_series:
      - {series: 'clusterctl_collective_baseline_ratio{step="a", hosts="n1", baseline="default"}', values: 0.91 0.5}
      - {series: 'clusterctl_collective_baseline_ratio{step="a", hosts="n1", baseline="tuned"}', values: 0.5 0.5}
      - {series: 'clusterctl_collective_verdict{step="a", hosts="n1", verdict="invalid"}', values: 0 1}
      - {series: 'clusterctl_collective_verdict{step="a", hosts="n1", verdict="valid"}', values: 1 0}
      - {series: 'clusterctl_step_status{step="a", hosts="n1", verb="bench", status="failed"}', values: 0 1}
      - {series: 'clusterctl_step_status{step="a", hosts="n2", verb="bench", status="failed"}', values: 0 1}
      - {series: 'clusterctl_step_status{step="b", hosts="n2", verb="run", status="failed"}', values: 1 1}
      - {series: 'clusterctl_step_expectations{step="a", hosts="n1", metric="busbw", outcome="missed"}', values: 0 1}
      - {series: 'clusterctl_step_expectations{step="a", hosts="n1", metric="busbw", outcome="met"}', values: 1 0}
    alert_rule_test:
      - {eval_time: 0m, alertname: ClusterctlBandwidthRegressed}
      - {eval_time: 0m, alertname: ClusterctlResultInvalid}
      - {eval_time: 0m, alertname: ClusterctlBenchmarkFailed}
      - {eval_time: 0m, alertname: ClusterctlExpectationMissed}
      - eval_time: 5m
        alertname: ClusterctlBandwidthRegressed
        exp_alerts:
          - exp_labels: {severity: warning, step: a, hosts: n1, baseline: default}
            exp_annotations: {summary: a on n1 is at 50% of its baseline}
      - eval_time: 5m
        alertname: ClusterctlResultInvalid
        exp_alerts:
          - exp_labels: {severity: warning, step: a, hosts: n1, verdict: invalid}
            exp_annotations: {summary: a on n1 gave an invalid result}
      - eval_time: 5m
        alertname: ClusterctlBenchmarkFailed
        exp_alerts:
          - exp_labels: {severity: warning, step: a, hosts: n2, verb: bench, status: failed}
            exp_annotations: {summary: a on n2 failed before it measured anything}
      - eval_time: 5m
        alertname: ClusterctlExpectationMissed
        exp_alerts:
          - exp_labels: {severity: warning, step: a, hosts: n1, metric: busbw, outcome: missed}
            exp_annotations: {summary: a on n1 missed what it expects of busbw}

  - name: staleness
    interval: 5m
    input_series:
      - {series: 'clusterctl_collective_timestamp_seconds{playbook="health", step="a", hosts="n1"}', values: 0x48}
      - {series: 'clusterctl_collective_timestamp_seconds{playbook="health", step="a", hosts="n2"}', values: 0+300x48}
      - {series: 'clusterctl_collective_timestamp_seconds{playbook="once", step="a", hosts="n1"}', values: 0x48}
      - {series: clusterctl_version_info, values: 1x12}
    alert_rule_test:
      - {eval_time: 3h, alertname: ClusterctlMeasurementStale}
      - {eval_time: 70m, alertname: ClusterctlMetricsAbsent}
      - eval_time: 4h
        alertname: ClusterctlMeasurementStale
        exp_alerts:
          - exp_labels: {severity: warning, playbook: health, step: a, hosts: n1}
            exp_annotations: {summary: a on n1 was last measured 4h 0m 0s ago}
      - eval_time: 90m
        alertname: ClusterctlMetricsAbsent
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "No metrics come from clusterctl, so no other alert can fire"}

  - name: rollouts
    interval: 5m
    input_series:
      - {series: 'clusterctl_rollout_state{artifact="ops", into="/a", host="n1", state="rolled_back"}', values: 0 1x24}
      - {series: 'clusterctl_rollout_state{artifact="ops", into="/a", host="n2", state="rolled_back"}', values: 0 1x24}
      - {series: 'clusterctl_rollout_undone{artifact="ops", into="/a", host="n2"}', values: 0x24}
      - {series: 'clusterctl_rollout_state{artifact="ops", into="/a", host="n3", state="rolled_back"}', values: 1x24}
      - {series: 'clusterctl_rollout_undone{artifact="ops", into="/a", host="n3"}', values: 1x24}
      - {series: 'clusterctl_rollout_drifted{artifact="ops", into="/a", host="n1"}', values: 0 1x24}
      - {series: 'clusterctl_rollout_state{artifact="ops", into="/b", host="n1", state="live"}', values: 1x24}
      - {series: 'clusterctl_rollout_state{artifact="ops", into="/b", host="n1", state="rolled_back"}', values: 0x24}
      - {series: 'clusterctl_rollout_drifted{artifact="ops", into="/b", host="n1"}', values: 0x24}
      - {series: 'clusterctl_rollout_drifted{artifact="ops", into="/b", host="n2"}', values: 1x24}
    alert_rule_test:
      - {eval_time: 0m, alertname: ClusterctlRolloutFailed}
      - {eval_time: 55m, alertname: ClusterctlRolloutDrifted}
      - eval_time: 5m
        alertname: ClusterctlRolloutFailed
        exp_alerts:
          - exp_labels: {severity: critical, artifact: ops, into: /a, state: rolled_back}
            exp_annotations: {summary: ops in /a is rolled_back on 2 host(s)}
      - eval_time: 90m
        alertname: ClusterctlRolloutDrifted
        exp_alerts:
          - exp_labels: {severity: warning, artifact: ops, into: /b}
            exp_annotations: {summary: ops in /b is not the wanted release on 1 host(s)}

  - name: the fleet
    interval: 5m
    input_series:
      - {series: 'clusterctl_topology_info{host="n1", fingerprint="old"}', values: 1 stale}
      - {series: 'clusterctl_topology_info{host="n1", fingerprint="new"}', values: _ 1x300}
      - {series: 'clusterctl_topology_info{host="n2", fingerprint="old"}', values: 1x300}
      - {series: 'clusterctl_diagnosis_suspect_slowdown_ratio{kind="nic", hosts="n1", confirmed="true"}', values: "0.4"}
      - {series: 'clusterctl_diagnosis_suspect_slowdown_ratio{kind="nic", hosts="n2", confirmed="false"}', values: "0.4"}
    alert_rule_test:
      - {eval_time: 0m, alertname: ClusterctlTopologyChanged}
      - {eval_time: 25h, alertname: ClusterctlTopologyChanged}
      - eval_time: 1h
        alertname: ClusterctlTopologyChanged
        exp_alerts:
          - exp_labels: {severity: warning, host: n1}
            exp_annotations: {summary: The topology of n1 has changed in the last day}
      - eval_time: 0m
        alertname: ClusterctlSuspectConfirmed
        exp_alerts:
          - exp_labels: {severity: warning, kind: nic, hosts: n1, confirmed: "true"}
            exp_annotations: {summary: A nic of n1 loses 40% of its bandwidth}

  - name: hosts and cables
    input_series:
      - {series: 'clusterctl_host_up{host="n1"}', values: "0"}
      - {series: 'clusterctl_host_up{host="n2"}', values: "0"}
      - {series: 'clusterctl_host_drained{host="n2"}', values: "1"}
      - {series: 'clusterctl_health_finding{host="n1", device="mlx5_0", check="port", severity="error", action="inspect"}', values: "1"}
      - {series: 'clusterctl_health_finding{host="n2", check="heat", severity="warning", action="watch"}', values: "1"}
      - {series: 'clusterctl_health_status{host="n1", status="unknown"}', values: "0"}
      - {series: 'clusterctl_health_status{host="n3", status="unknown"}', values: "1"}
      - {series: 'clusterctl_fabric_fault{rule="slow-link", severity="error", parts="leaf1, n1"}', values: "1"}
    alert_rule_test:
      - eval_time: 0m
        alertname: ClusterctlHostDown
        exp_alerts:
          - exp_labels: {severity: critical, host: n1}
            exp_annotations: {summary: n1 did not answer the last run}
      - eval_time: 0m
        alertname: ClusterctlHardwareFault
        exp_alerts:
          - exp_labels: {severity: critical, host: n1, device: mlx5_0, check: port, action: inspect}
            exp_annotations: {summary: "n1 mlx5_0 failed the check port; repair: inspect"}
      - eval_time: 0m
        alertname: ClusterctlHealthUnknown
        exp_alerts:
          - exp_labels: {severity: warning, host: n3, status: unknown}
            exp_annotations: {summary: The health of n3 could not be read}
      - eval_time: 0m
        alertname: ClusterctlCablingFault
        exp_alerts:
          - exp_labels: {severity: warning, rule: slow-link, parts: "leaf1, n1"}
            exp_annotations: {summary: "slow-link at leaf1, n1"}

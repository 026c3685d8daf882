# Accept new or repaired hosts. With no thresholds, it judges them against each other.
# A failure does not stop it, so one pass lists all that is wrong. Its last lines name the hosts that failed.
#
#   clusterctl apply playbooks/acceptance.yaml --hosts 'gpu[17-24]'
#   clusterctl apply playbooks/acceptance.yaml --hosts 'gpu[17-24]' --set alone=450GB/s --set together=350GB/s --set burn=2h
#   clusterctl runs report -o sign-off.html
version: 1
name: acceptance
vars:
  # The least bus bandwidth at the largest size, such as 450GB/s or `80% of the ceiling`.
  # Give them to find a fault that every host has.
  alone: "" # default: 90% of the median host, where a host has several accelerators
  together: ""
  max_size: "" # default: 1G on accelerators, 16M in host memory
  burn: 1m
  python: "" # an interpreter with torch, for the burn-in; without one, that step is skipped
steps:
  - {name: inventory, keep_going: true, inventory: {}}

  - name: doctor
    keep_going: true
    run: ["{{ host.python }}", -m, clusterctl, doctor, --local]

  - name: lint
    keep_going: true
    run: ["{{ host.python }}", -m, clusterctl, topo, lint]

  - {name: health, keep_going: true, health: {}}

  - name: alone
    each_host: true
    parallel: all
    keep_going: true
    drop_failed: true # a slow host would spoil the figures of all that follows
    bench:
      sizes: {from: 1M, to: "{{ vars.max_size or none }}"}
      expect:
        wrong: {max: 0}
        busbw: >-
          {{ {'min': vars.alone} if vars.alone else {'min': '90% of the median host'} if host.gpus > 1 else none }}

  - name: pairs
    keep_going: true
    drop_failed: true
    diagnose:
      # Few sizes, as a slow link makes each of them long: 4M in host memory, and up to 1G on accelerators.
      sizes: "{{ vars.max_size or {'from': '4M', 'factor': 16} }}"

  - name: together
    keep_going: true
    bench:
      sizes: {from: 1M, to: "{{ vars.max_size or none }}"}
      expect:
        wrong: {max: 0}
        busbw: "{{ {'min': vars.together} if vars.together else none }}"

  - name: burn-in
    each_host: true
    parallel: all
    keep_going: true
    expect: "{{ {'tflops': {'min': '85% of the median host'}} if host.gpus else none }}" # its slowest device
    burn: {duration: "{{ vars.burn }}", python: "{{ vars.python or none }}", optional: true}

  # Error counters are judged by how they grew since the first reading.
  - {name: health again, keep_going: true, health: {}}

  - {name: sign-off, always: true, signoff: {}}

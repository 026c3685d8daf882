# Applied twice: once to save baselines, and again, with `again`, after a host has been throttled.
version: 1
name: watched
vars: {folder: null, private: null, topology: null, mpirun: null, api_key: null, again: false}
env: {DEPLOY_PASSWORD: "{{ vars.api_key }}"}
hosts: n[1-2]
steps:
  - name: over the "network"
    ranks: {per_host: 1}
    bench: {tool: mpi, sizes: {from: 128K, to: 256K}, iters: 3, warmup: 1}

  # A ceiling needs GPUs. It comes from a topology file here, and a script prints made-up figures.
  - name: simulated GPUs
    when: "{{ vars.again }}"
    hosts: n1
    topology: "{{ vars.topology }}"
    ranks: {per_host: 4, mpirun: "{{ vars.mpirun }}"}
    matrix: {log: [right, wrong]}
    env: {LOG: "{{ vars.folder }}/{{ matrix.log }}.log"}
    keep_going: true
    bench:
      tool: nccl-tests
      path: "{{ vars.folder }}"
      sizes: {from: 1M, to: 4M}
      expect: {busbw: {min: 90% of the ceiling}}

  - name: compile
    matrix: {login: ["me:{{ vars.api_key }}"]}
    build:
      name: tiny
      source: "{{ vars.folder }}/tiny"
      steps: [{name: cc, run: [cc, -shared, -o, "{{ build.out }}/libtiny.so", tiny.c]}]

  - name: ship
    rollout: {artifact: tiny, into: "{{ vars.private }}/good"}

  - name: ship badly
    when: "{{ vars.again }}"
    matrix: {then: [rollback, halt, undo]}
    keep_going: true
    rollout:
      artifact: tiny
      into: "{{ vars.private }}/{{ matrix.then }}"
      on_failure: "{{ 'rollback' if matrix.then == 'rollback' else 'halt' }}"
      gate: [{name: refuse, run: ["false"]}]

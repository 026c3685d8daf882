# Ascend NPUs, through CANN's hccl_test. Build it first: make, in the toolkit's tools/hccl_test.
#
#   clusterctl apply playbooks/hccl-test.yaml --set 'min_busbw=95% of the baseline'
version: 1
name: hccl-test
vars:
  toolkit: /usr/local/Ascend/ascend-toolkit # newer releases: /usr/local/Ascend/cann
  collectives: [all_reduce, all_gather, reduce_scatter, alltoall]
  max_size: 1G
  min_busbw: "" # at max_size
source: "{{ vars.toolkit }}/set_env.sh"
env:
  PATH:
    prepend: ["{{ vars.toolkit }}/tools/hccl_test/bin", "{{ vars.toolkit }}/latest/tools/hccl_test/bin"]
  HCCL_BUFFSIZE: 2048 # in MB; the default of 200 holds large messages back
  HCCL_CONNECT_TIMEOUT: 600 # in seconds; large jobs outlast the default of 120
steps:
  - name: sweep
    matrix: {collective: "{{ vars.collectives }}"}
    keep_going: true
    bench:
      tool: hccl_test
      collective: "{{ matrix.collective }}"
      dtype: float32
      sizes: {from: 8K, to: "{{ vars.max_size }}"}
      expect:
        busbw: "{{ {'min': vars.min_busbw} if vars.min_busbw else none }}"
        wrong: {max: 0}

# An all-reduce sweep across every host, with its data checked.
#
#   clusterctl apply playbooks/allreduce.yaml
#   clusterctl apply playbooks/allreduce.yaml --hosts 'gpu[01-16]'
#
# With accelerators it runs one rank on each, from 8 bytes to 1G. It needs only the vendor's library.
# Without any it runs two ranks a host in host memory, to 16M. The result says which it measured.
version: 1
name: allreduce
steps:
  - name: allreduce
    ranks: {per_host: auto}
    bench:
      collective: all_reduce
      tool: auto

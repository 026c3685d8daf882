steps:
  - name: s
    bench: {tool: mpi, sizes: 1M, expect: {busbw: {min: 90% of the median host}}}
    each_host: true
    repeat_for: 30m

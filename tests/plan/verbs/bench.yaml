steps:
  - name: s
    bench: {tool: mpi, sizes: 1M, expect: {busbw: {min: 90% of the median host}}}
    each_host: true
    repeat_for: 30m
# expect: busbw: at least 90% of the median host
# repeat for: 30 min
# == s [host=n4] bench on n4

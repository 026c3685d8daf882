steps:
  - name: s
    build: {name: ops, source: ., cmake: {}, outputs: [lib/ops.so]}
# artifact: ops
# steps: configure; build; install

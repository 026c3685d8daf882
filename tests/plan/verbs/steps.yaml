steps:
  - name: s
    each_host: true
    parallel: all
    drop_failed: true
    steps: [{name: inner, include: shell.yaml}]

steps:
  - name: s
    each_host: true
    parallel: all
    drop_failed: true
    steps: [{name: inner, include: shell.yaml}]
    retries: 2
# == s / inner / s [host=n2] shell on n2
# drop failed: true
# parallel: all
# group s: retries 2

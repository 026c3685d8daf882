steps:
  - name: s
    shell: echo "$HOME"
    expect: {gbps: {min: 90% of the median host}}

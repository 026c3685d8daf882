steps:
  - name: s
    shell: echo "$HOME"
    expect: {gbps: {min: 90% of the median host}}
# command: bash -e -o pipefail -c 'echo "$HOME"'
# expect outputs: gbps: at least 90% of the median host

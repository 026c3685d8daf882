steps:
  - name: s
    script: [shell.yaml, "{{ host.name }}"]

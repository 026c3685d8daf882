steps:
  - name: s
    script: [shell.yaml, "{{ host.name }}"]
# == s script on n[1-4]

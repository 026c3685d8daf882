steps:
  - name: s
    fetch: ["*.log"]
    always: true
# files: *.log
# always: true

steps:
  - name: s
    fetch: ["*.log"]
    always: true

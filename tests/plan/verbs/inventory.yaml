steps:
  - name: s
    inventory: {}

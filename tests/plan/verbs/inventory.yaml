steps:
  - name: s
    inventory: {}
# == s inventory on n[1-4]

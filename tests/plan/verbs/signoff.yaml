steps:
  - name: s
    signoff: {}

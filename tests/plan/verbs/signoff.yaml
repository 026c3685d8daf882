steps:
  - name: s
    signoff: {}
# == s signoff on n[1-4]

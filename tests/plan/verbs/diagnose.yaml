steps:
  - name: s
    diagnose: {sizes: 1G}
# == s diagnose on n[1-4]
# sizes: 1G

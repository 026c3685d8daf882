steps:
  - name: s
    diagnose: {sizes: 1G}

steps:
  - name: s
    burn: {duration: 10m}
# duration: 10 min

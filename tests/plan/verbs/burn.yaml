steps:
  - name: s
    burn: {duration: 10m}

steps:
  - name: s
    rollout: {from: ., into: /opt/ops, waves: [1, 100%]}

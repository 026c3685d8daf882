steps:
  - name: s
    rollout: {from: ., into: /opt/ops, waves: [1, 100%]}
# waves: n1; n[2-4]

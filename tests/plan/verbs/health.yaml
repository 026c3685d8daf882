steps:
  - name: s
    health: {mute: [system]}
# changes: the check system is muted

steps:
  - name: s
    health: {mute: [system]}

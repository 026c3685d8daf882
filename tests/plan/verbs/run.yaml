steps:
  - name: s
    run: [echo, "{{ host.name }}"]
    stop: {signal: USR1, grace: 5m}
    lease: 2m
    stall: 10m
    exclusive: true
    retries: {count: 3, delay: 1m, spares: n4}

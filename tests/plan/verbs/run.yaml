steps:
  - name: s
    run: [echo, "{{ host.name }}"]
    stop: {signal: USR1, grace: 5m}
    lease: 2m
    stall: 10m
    exclusive: true
    retries: {count: 3, delay: 1m, spares: n4}
# == s run on n[1-3]
# spares: n4
# stop: SIGUSR1, then SIGKILL after 5 min
# lease: 2 min
# stall: 10 min
# command: echo n2 (n2)

steps:
  - name: s
    copy: {from: shell.yaml, to: /etc/site.conf, mode: "0644"}
# to: /etc/site.conf
# mode: 0644

"""From a playbook and its hosts' facts to a plan. Also the verb interface, and the simple verbs."""

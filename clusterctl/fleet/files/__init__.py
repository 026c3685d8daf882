"""Files between the controller and the hosts."""

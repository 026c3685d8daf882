"""What runs in each host's agent."""

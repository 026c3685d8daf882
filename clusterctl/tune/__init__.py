"""Find the fastest setting at each message size."""

"""Find what is wrong with a host."""

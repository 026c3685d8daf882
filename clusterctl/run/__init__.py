"""Execute a plan, and record it."""

"""Each vendor's accelerators, read from the live host or from saved output."""

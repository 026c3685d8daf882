"""The switches and cables between hosts."""

"""Measure a collective, and judge the result."""

"""Compile operators, and ship them."""

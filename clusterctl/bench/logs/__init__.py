"""Read the output of any benchmark tool."""

"""Name the slow host, GPU, NIC or link."""

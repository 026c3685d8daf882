"""Start ranks under mpirun, without ssh."""

"""The fidelity check, with one module for each explanation kind."""

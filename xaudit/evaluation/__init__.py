"""The runtime of metrics: shared inputs, cases under test, deletion curves and similarity."""

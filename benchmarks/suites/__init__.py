"""The suites of `benchmarks.speed`. Each module defines `iter_comparisons()`."""

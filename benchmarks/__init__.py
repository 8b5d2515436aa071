"""Benchmarks of speed, memory and the audit's error rates. See docs/benchmarks.md."""

"""Rosenfeld's D, R, F and S. `docs/rosenfeld.md` defines them."""

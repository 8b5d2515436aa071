"""Saved audits and explanations. `docs/saved-format.md` is the specification."""

from xaudit.serialization.archive import load, save

__all__ = ["load", "save"]

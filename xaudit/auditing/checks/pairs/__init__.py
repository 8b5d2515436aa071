"""The rules for a method's interaction values. See `docs/interactions.md`."""

"""Immutable results: every explanation class, and `AuditResult`."""

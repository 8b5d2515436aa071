"""The tables of an `AuditResult`. They are built from collected results, with no model call."""

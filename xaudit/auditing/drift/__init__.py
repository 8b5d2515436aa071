"""The comparison of two audits: changed effects, reasons, verdicts and scores."""

"""The audit: its configuration, scheduler, checks, statistics and result tables."""

"""The `xaudit` command-line interface."""

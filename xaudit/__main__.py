"""The entry point of `python -m xaudit`."""

from xaudit.cli.main import app

app(prog_name="xaudit")

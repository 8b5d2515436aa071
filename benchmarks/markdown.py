"""Printing of Markdown tables, one row at a time."""

EMPTY_CELL = "–"


def print_header(column_names):
    """Print the header row and the separator row."""
    print_row(column_names)
    print("|---" * len(column_names) + "|")


def print_row(texts):
    """Print one row and flush it, because the next may take minutes."""
    print("|", " | ".join(texts), "|", flush=True)

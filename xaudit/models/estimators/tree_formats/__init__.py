"""One reader per library. A reader refuses any part of a format that it doesn't know."""

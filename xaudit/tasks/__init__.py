"""Resolved explanation requests, and their construction from user arguments."""

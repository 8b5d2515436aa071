"""Presentation of results: the HTML report, plots and notebook views."""

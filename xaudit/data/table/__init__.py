"""Tabular inputs."""

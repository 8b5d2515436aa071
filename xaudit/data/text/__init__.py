"""Text inputs."""

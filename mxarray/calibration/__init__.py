"""Rounding a weight with the help of its inputs."""

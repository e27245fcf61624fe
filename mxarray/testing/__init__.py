"""Checks of a gradient rule, and of a device against the reference."""

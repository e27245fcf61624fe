"""Triton source. Parameters in capitals are compile-time constants, mostly records from `specs`."""

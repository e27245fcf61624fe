"""Kernels, generated from format records."""

"""Attention whose six products are quantized."""

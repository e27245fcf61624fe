"""Measuring and showing quantization error."""

from mxarray.analysis.measure import analyze
from mxarray.analysis.view import html

__all__ = ["analyze", "html"]

"""Saving and loading trees."""

from mxarray.files import pickling
from mxarray.files.storage import load, save

__all__ = ["load", "save"]

pickling.register()

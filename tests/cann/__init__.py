"""A stand-in for CANN in host memory, on which the real torch_npu wheel runs without a card.

    python -m tests.cann --chip 950 --cann 9.2 -m pytest tests/npu

The vendor's host code and meta functions run unchanged. The kernels under them are ours: they refuse
any call outside the vendor's documented contract, compute from the raw bytes in NumPy, and leave 0xFF
wherever the device leaves memory unwritten. They share no code with mxarray, and have not been compared
with hardware.
"""

from tests.cann.loader import chip, load, release
from tests.cann.recording import record

__all__ = ["chip", "load", "record", "release"]

"""Runs the `cpu` backend's kernels as aarch64 code under qemu, from a Python process on another CPU.

`python -m tests.arm --cpu cortex-a53 tests/cpu` is pytest with every launch sent there. LLVM is told that the
host is that Arm CPU, so the backend chooses, compiles and links its Arm kernels in the usual way. Only the
jump to them is replaced. Torch's own operators, the reference backend and any subprocess still run natively.
"""

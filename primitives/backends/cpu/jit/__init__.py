"""A small compiler for vector kernels, over llvmlite. It knows nothing about formats."""

"""The kernels. Each takes the descriptors and scalars named in signatures.py and writes its outputs."""

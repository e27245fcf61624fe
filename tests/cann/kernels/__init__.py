"""The kernels. Each takes the descriptors and scalars that its entry point names, and writes its outputs."""

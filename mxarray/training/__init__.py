"""The projection: what to quantize in each of its three products, and its gradient rule."""

"""Values: elements, formats, layouts, groups, quantized tensors and keys."""

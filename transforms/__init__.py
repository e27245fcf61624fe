"""Function transforms, and the primitives with their gradient rules."""

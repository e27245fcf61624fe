"""The public form of each primitive, with its gradient rule."""

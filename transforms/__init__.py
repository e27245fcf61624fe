"""Function transforms. `rules/` gives each primitive its gradient."""

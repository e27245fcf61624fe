"""Operations without gradient rules: argument checks, shape rules, vmap rules and dispatch."""

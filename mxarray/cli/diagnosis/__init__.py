"""How `mxarray verify` survives a failure, finds the operator behind it and reports it."""

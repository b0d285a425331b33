"""`ovl compat`: other systems' flags, as our own commands."""

"""`ovl optimize`."""

"""`ovl serve`."""

"""`ovl doctor` and `ovl fetch`, which both build the configured backends and call them."""

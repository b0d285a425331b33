"""`ovl doctor` and `ovl fetch`. Both learn what a set-up needs by using what it wires."""

"""The files that are written beside a run's store, for people and other programs."""

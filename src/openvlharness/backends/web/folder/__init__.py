"""Image search in the user's own folder of labelled pictures."""

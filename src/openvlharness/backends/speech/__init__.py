"""Speech recognition: finding the speech in a recording, and transcribing it."""

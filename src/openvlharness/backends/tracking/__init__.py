"""Following objects through a video, with any detector."""

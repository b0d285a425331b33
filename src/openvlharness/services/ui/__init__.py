"""The web UI, for asking questions and exploring evaluation runs."""

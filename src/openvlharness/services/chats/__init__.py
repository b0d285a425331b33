"""The chats, files and extractions that the web UI and `ovl chat` keep."""

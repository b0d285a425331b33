"""Chat models behind one protocol: on a server, at a hosted API, or in this process."""

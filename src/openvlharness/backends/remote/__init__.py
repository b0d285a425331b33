"""Backends that run on another server, a model worker or a router, and their wire formats."""

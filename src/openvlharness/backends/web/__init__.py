"""Backends of the web tools: text search, reverse image search and page visits."""

"""Utilities that every layer may use: errors, files, HTTP, and parsers for text and numbers."""

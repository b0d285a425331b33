"""The backends that do the tools' work: a protocol for each operation, and implementations."""

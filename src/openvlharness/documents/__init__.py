"""The structure of pages and charts, and the questions about them that code can answer."""

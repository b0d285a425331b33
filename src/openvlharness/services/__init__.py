"""The servers: tool router, workers, image host, OpenAI-compatible API, MCP server and web UI."""

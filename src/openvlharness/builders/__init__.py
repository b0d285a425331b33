"""Building solvers, models, tools and backends from a validated configuration."""

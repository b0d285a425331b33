"""The spatial reasoning and video benchmarks that SpatialClaw is evaluated on."""

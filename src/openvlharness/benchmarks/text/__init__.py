"""The text benchmarks that MAS-PromptBench is evaluated on: reasoning, coding and tool use."""

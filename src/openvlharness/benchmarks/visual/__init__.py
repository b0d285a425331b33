"""The visual benchmarks of upstream OpenVLHarness, in VLMEvalKit's table format."""

"""The visual benchmarks that OpenVLHarness is evaluated on, in VLMEvalKit's table format."""

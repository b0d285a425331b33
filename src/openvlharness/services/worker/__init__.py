"""Workers: one vision model each, under the published contract of its kind."""

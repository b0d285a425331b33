"""Counting objects of any kind: DINOv2 says what looks alike, and SAM separates it."""

"""Downloading models and datasets from the Hugging Face Hub."""

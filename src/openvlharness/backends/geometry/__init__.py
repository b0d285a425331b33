"""Backends for depth estimation, camera poses and 3D reconstruction."""

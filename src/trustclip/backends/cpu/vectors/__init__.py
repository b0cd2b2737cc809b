"""Explicit vectors, and the pointers that they are loaded through."""

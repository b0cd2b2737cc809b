"""Writes an agent as an ONNX model."""

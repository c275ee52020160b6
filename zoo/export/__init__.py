"""Turning a model's torch module into an ONNX graph."""

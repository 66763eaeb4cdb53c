"""Building the bundle's ONNX graphs."""

"""A model in production: behind HTTP, or as an ONNX file. Each needs its own extra."""

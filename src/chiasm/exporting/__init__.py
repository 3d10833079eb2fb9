"""A run as ONNX files: its own layers, traced on padded batches, and checked against its own answers."""

"""The ONNX exporters, existing ONNX files, and ONNX Runtime."""

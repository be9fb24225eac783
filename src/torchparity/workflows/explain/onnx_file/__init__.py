"""Looking inside an existing ONNX file for the module that is wrong."""

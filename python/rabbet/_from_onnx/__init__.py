"""The ONNX importer. It lies below the driver, which calls it; `rabbet.onnx` lies above."""

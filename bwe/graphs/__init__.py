"""Execution of ONNX graphs: in ONNX Runtime, partly in ncnn, or in PyTorch for gradients."""

"""The tables of ONNX cases. Every module has a list CASES, and every op is in one."""

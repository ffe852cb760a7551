"""The small predictor that `export` writes beside a model, which needs only NumPy and onnxruntime."""

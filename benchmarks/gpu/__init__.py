"""The GPU benchmark. It needs neither Ray nor MLflow."""

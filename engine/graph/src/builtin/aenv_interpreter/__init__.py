"""The server in `code-interpreter-v1`: E2B's code interpreter protocol in front of Jupyter kernels."""

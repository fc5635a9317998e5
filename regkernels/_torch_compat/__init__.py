"""All uses of PyTorch's private API.

No private name is required at import time: if a PyTorch release removes one, only the feature that
uses it fails. See `resolver.py`.
"""

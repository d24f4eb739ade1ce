"""Every use of a private name of PyTorch or torchao, in one file for each part of them.

A new version of PyTorch should break nothing outside this package.
"""

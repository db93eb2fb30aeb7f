"""The compiled loops that count what the built-in filters judge. Tests compare them with a version in plain Python.

numba's cache notices a change only in a kernel's own file. After editing `tags.py`, delete this `__pycache__`.
"""

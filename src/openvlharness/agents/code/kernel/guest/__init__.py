"""The API that the code agent's cells use. It runs in the sandbox, with only NumPy and Pillow.

The signatures and docstrings of the classes that `api_reference` lists are prompts: the model reads
them. The sandbox loads this package under another name, so its imports must be relative and stay
inside it.
"""

"""The code strategy's kernel: the API that cells use (`guest`) and the host code behind it."""

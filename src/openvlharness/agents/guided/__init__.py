"""The guided strategy, in which the harness calls the tools and the model reads the evidence."""

"""The sandbox: confined Python processes for code written by a model or taken from a dataset.

`kernel` is the interface, `process` starts and stops the processes, and `guest` runs inside them.
"""

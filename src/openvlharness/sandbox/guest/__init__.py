"""The code that runs inside the fork server and the kernels. The host imports some of it too.

Those processes load it as the top-level package `guest`, so its imports must be relative and stay
inside the package.
"""

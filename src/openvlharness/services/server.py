"""`python -m openvlharness.services.server`: upstream OpenVLHarness's name for the router."""

if __name__ == "__main__":
    import runpy
    import sys

    sys.argv[1:1] = ["serve", "router"]
    runpy.run_module("openvlharness", run_name="__main__")

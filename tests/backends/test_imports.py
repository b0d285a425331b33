import subprocess
import sys

SCRIPT = """
import importlib, pkgutil, sys
from openvlharness import backends
for module in pkgutil.walk_packages(backends.__path__, "openvlharness.backends."):
    # The first run in a process of their own, and the other is imported when its weights load.
    if ".colmap." not in module.name and not module.name.endswith(".detr_network"):
        importlib.import_module(module.name)
backends.ocr.is_rapid_ocr_installed()
print(sorted({"torch", "transformers", "cv2", "onnxruntime"} & set(sys.modules)))
"""


def test_importing_the_backends_loads_no_heavy_library():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).strip() == "[]"

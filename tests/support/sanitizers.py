"""Loads the ASan and UBSan builds of the native modules under `make sanitize`.

This module must be imported before regkernels.
"""

import importlib.machinery
import os
import sys
from pathlib import Path

SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
TEST_BUILD = Path(__file__).parents[2] / "build" / ("sanitize" if SANITIZED else "host")

called_kernels = set()


class _SanitizedModuleFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if not name.startswith(
            ("regkernels._cpu_", "regkernels._signature", "regkernels._image_lists")
        ):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, [str(TEST_BUILD)])
        if spec is None:
            raise ImportError(f"{name} has no sanitized build: run `make sanitize`")
        return spec


if SANITIZED:
    sys.meta_path.insert(0, _SanitizedModuleFinder)


def record_calls(module):
    """Wraps the kernels of `module` to add their labels to `called_kernels`. Returns all labels."""

    def wrap_kernel(label, kernel):
        def record_and_call(*args, **kwargs):
            called_kernels.add(label)
            kernel(*args, **kwargs)

        return record_and_call

    labels = set()
    for name, kernel in list(vars(module).items()):
        if callable(kernel) and not name.startswith("_") and name != "get_unavailable_reason":
            labels.add(label := f"{module.__name__.rpartition('.')[2]}.{name}")
            setattr(module, name, wrap_kernel(label, kernel))
    return labels

"""Each package imports only from packages below it in `LAYERS`."""

import ast
from importlib.util import resolve_name

from .support.backends import ROOT

# From top to bottom. Packages in one layer may import each other.
LAYERS = [
    {"__init__", "__main__", "_pickle_compat"},
    {"integrations"},
    {"nn", "compat", "augment"},
    {"_patching"},
    {"ops"},
    {"_dispatch"},
    {"backends"},
    {"reference"},
    {"_utils"},
    {"_torch_compat"},
    {"_image_lists", "_signature", "version"},
]
DEPTHS = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}


def find_upward_imports(path, source):
    """`path` is a tuple of components. Imports inside functions and TYPE_CHECKING blocks count."""
    modules = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), ".".join(path[:-1]))
            modules += [f"{base}.{alias.name}" for alias in node.names]
    depth = DEPTHS[path[1].removesuffix(".py")]
    components = [[*module.split("."), "__init__"] for module in modules]
    return [
        f"{'/'.join(path)} imports {module}"
        for module, (root, package, *_) in zip(modules, components, strict=True)
        # A name that is not a package is imported from regkernels/__init__.py.
        if root == "regkernels" and DEPTHS.get(package, 0) < depth
    ]


def test_imports_go_down_only():
    violations = [
        violation
        for path in sorted((ROOT / "regkernels").rglob("*.py"))
        for violation in find_upward_imports(path.relative_to(ROOT).parts, path.read_text())
    ]
    assert violations == []


def test_every_form_of_upward_import_is_detected():
    path = "regkernels", "ops", "example.py"
    for source in "from ..nn import base", "from .. import nn", "def f(): import regkernels":
        assert len(find_upward_imports(path, source)) == 1
    assert not find_upward_imports(path, "from . import noise\nfrom .._utils import checks")

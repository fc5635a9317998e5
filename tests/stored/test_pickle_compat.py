"""Every class and function that a release could pickle resolves to its current definition."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import regkernels as rk
from regkernels import _pickle_compat


def read_picklable_names():
    _header, *lines = Path(__file__).with_name("picklable_names.txt").read_text().splitlines()
    rows = map(str.split, lines)
    return [(module, package, name) for module, package, *names in rows for name in names]


def encode_global(module_name, name):
    return f"c{module_name}\n{name}\n.".encode()


def test_released_names_resolve():
    for module_name, package_name, name in read_picklable_names():
        value = pickle.loads(encode_global(module_name, name))
        if package_name == "private":
            assert callable(value)
        else:
            assert value is getattr(importlib.import_module(package_name), name)


def test_removed_module_resolves_before_regkernels_is_imported():
    data = encode_global("regkernels.adopt.blocks", "TimmViT")
    subprocess.run([sys.executable, "-c", f"import pickle; pickle.loads({data})"], check=True)


@pytest.mark.parametrize("package", [rk, rk.augment, rk.compat, rk.nn, rk.reference])
def test_public_names_are_pickled_by_public_package(package):
    for name in package.__all__:
        if callable(value := getattr(package, name)):
            assert pickle.dumps(value, 0).startswith(encode_global(package.__name__, name)[:-1])


class WithDict:
    pass


class WithSlots:
    __slots__ = ("new_name", "unchanged")


@pytest.mark.parametrize("cls", [WithDict, WithSlots])
def test_renamed_attribute_is_migrated(cls):
    _pickle_compat._add_state_migration(cls, {"old_name": "new_name"})
    instance, state = cls(), {"old_name": 1, "unchanged": 2}
    instance.__setstate__(state if cls is WithDict else (None, state))
    restored = pickle.loads(pickle.dumps(instance))
    assert (restored.new_name, restored.unchanged) == (1, 2)

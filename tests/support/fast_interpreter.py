"""Removes two overheads of Triton's interpreter, which are most of its time in these tests."""

import dataclasses


def speed_up_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter

    # The kernels compile without overflow checks too.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # Each call of a device function patches the language's modules, although once per launch is
    # enough.
    patch_language, run_grid = interpreter._patch_lang, interpreter.GridExecutor.__call__
    modules_by_namespace, patched = {}, set()

    def patch_language_once(function):
        if (modules := modules_by_namespace.get(function.__globals__.get("__name__"))) is None:
            modules = frozenset(v for v in function.__globals__.values() if v is tl or v is tl.core)
            modules_by_namespace[function.__globals__.get("__name__")] = modules
        if modules in patched:
            return None
        patched.add(modules)
        return patch_language(function)

    def run_grid_with_new_patches(self, *args, **kwargs):
        patched.clear()
        try:
            return run_grid(self, *args, **kwargs)
        finally:
            patched.clear()

    interpreter._patch_lang = patch_language_once
    interpreter.GridExecutor.__call__ = run_grid_with_new_patches

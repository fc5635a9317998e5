"""Imports regkernels as if a PyTorch release had removed private names. Run in a subprocess."""

import contextlib
import pkgutil

import pytest
import torch

# PyTorch itself calls these, so they are restored after the import.
NAMES_WITH_FALLBACK = [
    "torch._C._are_functorch_transforms_active",
    "torch._C._disabled_torch_function_impl",
    "torch._C._dispatch_tls_is_dispatch_key_included",
    "torch._C._get_dispatch_mode",
    "torch._C._is_tracing",
    "torch._C._len_torch_dispatch_stack",
    "torch._C._len_torch_function_stack",
    "torch._C._TorchDispatchModeKey",
    "torch.autograd.forward_ad._current_level",
    "torch.compiler._is_exporting_flag",
]
NAMES_WITHOUT_FALLBACK = [
    "torch._assert_async",
    "torch._C._current_autograd_node",
    "torch._C._overlaps",
    "torch._foreach_add_",
    "torch._foreach_mul",
    "torch._foreach_mul_",
    "torch._foreach_norm",
    "torch._foreach_sign",
]


@contextlib.contextmanager
def delete_names(paths):
    with pytest.MonkeyPatch.context() as patch:
        for path in paths:
            module, _, name = path.rpartition(".")
            patch.delattr(pkgutil.resolve_name(module), name)
        yield


def main():
    with delete_names(NAMES_WITHOUT_FALLBACK):
        with delete_names(NAMES_WITH_FALLBACK), pytest.warns(RuntimeWarning, match="slower"):
            import regkernels as rk

        x, key = torch.ones(64, requires_grad=True), rk.new_key(0)
        output = rk.dropout(x, 0.5, key=key)
        output.sum().backward()
        assert torch.equal(output, 2.0 * rk.dropout_mask(x.shape, 0.5, key=key))
        assert torch.equal(x.grad, output)
        assert not torch.equal(rk.dropout(x), rk.dropout(x))
        with pytest.raises(RuntimeError, match=r"inplace=True requires .*torch\._C\._overlaps"):
            rk.dropout_add(torch.ones(4), torch.ones(4), 0.5, inplace=True)


if __name__ == "__main__":
    main()

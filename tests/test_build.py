"""CUDA toolkit detection in the build, and the PyTorch behavior that csrc relies on."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from regkernels import _signature

from .support.backends import ROOT

TOOL_DIRECTORY = Path(sys.executable).parent
DEFAULT_ARCHITECTURES = "sm_75 sm_80 sm_86 sm_89 sm_90 compute_80"


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    "arch_list, smi_script, expected",
    [
        ("", "exit 9", DEFAULT_ARCHITECTURES),
        ("", "echo 9.0; echo 8.6; echo 9.0", "sm_86 sm_90 compute_80"),
        ("", "echo 7.5", "sm_75 compute_75"),
        ("", "echo 12.0", "compute_80"),  # newer than this nvcc
        ("", "echo Driver 580.1 does not match; exit 18", DEFAULT_ARCHITECTURES),
        ("7.5 9.0a;8.6+PTX", "echo 9.0", "sm_75 sm_90a sm_86 compute_80"),
    ],
)
def test_cuda_architecture_selection(tmp_path, arch_list, smi_script, expected):
    write_script(tmp_path / "nvidia-smi", smi_script)
    nvcc = write_script(tmp_path / "nvcc", r"printf 'sm_%s\n' 70 75 80 86 89 90")
    program = tmp_path / "show.cmake"
    program.write_text(
        f"cmake_minimum_required(VERSION 3.24)\ninclude({ROOT}/csrc/cuda/architectures.cmake)\n"
        "message(${CUDA_ARCHITECTURE_NAMES})"
    )
    path = os.pathsep.join([str(tmp_path), str(TOOL_DIRECTORY), os.environ["PATH"]])
    options = f"-DRK_CUDA_ARCH_LIST={arch_list}", f"-DCMAKE_CUDA_COMPILER={nvcc}"
    command = [shutil.which("cmake", path=path), *options, "-P", program]
    result = subprocess.run(command, env={"PATH": path}, capture_output=True, text=True, check=True)
    assert result.stderr.strip() == expected


@pytest.mark.parametrize("required", [False, True])
def test_nvcc_failure_is_fatal_only_if_cuda_is_required(tmp_path, monkeypatch, required):
    monkeypatch.setenv(
        "CUDACXX", str(write_script(tmp_path / "nvcc", "echo unsupported GNU version; exit 1"))
    )
    monkeypatch.setenv("PATH", str(TOOL_DIRECTORY), prepend=os.pathsep)
    monkeypatch.setenv("REGKERNELS_BUILD_CUDA", "1" if required else "")
    with mock.patch("setuptools.setup"):
        build_modules = runpy.run_path(str(ROOT / "setup.py"))["build_modules"]
    run = subprocess.run

    def run_without_compiling(command, **options):
        return run([*command, "--target", "help"] if "--build" in command else command, **options)

    monkeypatch.setattr(subprocess, "run", run_without_compiling)
    if required:
        with pytest.raises(subprocess.CalledProcessError):
            build_modules(tmp_path / "build")
    else:
        build_modules(tmp_path / "build")
        ninja_file = (tmp_path / "build" / "build.ninja").read_text()
        assert "_cpu_baseline" in ninja_file and ".cu" not in re.findall(r"\.\w+", ninja_file)


def test_csrc_uses_only_tested_private_api():
    text = "".join(
        path.read_text()
        for path in (ROOT / "csrc" / "python").glob("*.[ch]*")
        if path.suffix in (".cpp", ".h")
    )
    assert set(re.findall(r'"(_\w+)"', text)) == {
        "_C",
        "_cuda_getCurrentRawStream",
        "__dlpack_c_exchange_api__",
    }


@pytest.mark.oldest_torch
def test_cuda_build_of_torch_has_raw_stream_getter():
    assert hasattr(torch._C, "_cuda_getCurrentRawStream") or not torch.backends.cuda.is_built()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_raw_stream_is_current_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch._C._cuda_getCurrentRawStream(stream.device.index) == stream.cuda_stream


@pytest.mark.oldest_torch
@pytest.mark.native
def test_dlpack_preserves_tensor_metadata():
    """Strides of size-1 dimensions are not normalized, and tensors that require grad work."""

    def get_signature(x):
        return _signature.get_launch_signature((x,), 0)

    base = torch.zeros(64)
    views = [
        base.as_strided((1, 4), (4, 1)),
        base.as_strided((1, 4), (8, 1)),
        base.as_strided((1, 4), (4, 1), 1),
        base.as_strided((1, 4), (4, 0)),
        base.as_strided((4, 1), (1, 4)),
        base.int().as_strided((1, 4), (4, 1)),
    ]
    assert len(set(map(get_signature, views))) == len(views)
    assert get_signature(torch.zeros(1, 4, requires_grad=True)) == get_signature(views[0])

"""Runs CMake and Ninja. Sources and flags are in CMakeLists.txt."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def build_modules(build_directory: Path) -> None:
    """Builds the native modules into `build_directory`/modules.

    If the build fails and REGKERNELS_BUILD_CUDA is not set, it is retried without CUDA.
    """
    cuda = os.environ.get("REGKERNELS_BUILD_CUDA")
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count())
    options = {
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": build_directory / "modules",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
        "RK_CUDA_ARCH_LIST": os.environ.get("TORCH_CUDA_ARCH_LIST", ""),
    }

    def run_cmake(*flags: str) -> None:
        configure = ["cmake", "-G", "Ninja", "-S", str(ROOT), "-B", str(build_directory), *flags]
        subprocess.run(configure + [f"-D{k}={v}" for k, v in options.items()], check=True)
        subprocess.run(["cmake", "--build", str(build_directory), "--parallel", jobs], check=True)

    try:
        # --fresh discards cached tool paths, which change with each isolated build.
        run_cmake("--fresh", f"-DRK_CUDA={cuda or 1}", f"-DRK_REQUIRE_CUDA={cuda or 0}")
    except subprocess.CalledProcessError:
        if cuda:
            raise
        # For example, nvcc is older than 11.8 or does not support the host compiler.
        print("warning: rebuilding without the CUDA kernels: GPUs will use the Triton backend")
        run_cmake("-DRK_CUDA=0")


class CMakeBuild(build_ext):
    def run(self) -> None:
        suffix = sysconfig.get_config_var("EXT_SUFFIX")
        modules = Path(self.build_temp).resolve() / "modules"
        # Remove modules that this configuration may no longer build. Relinking is fast.
        for stale in modules.glob(f"*{suffix}"):
            stale.unlink()
        build_modules(modules.parent)

        package = Path(self.get_ext_fullpath("regkernels._cpu_baseline")).parent
        self.mkpath(str(package))
        for stale in package.glob(f"_c*{suffix}"):
            stale.unlink()
        for module in modules.glob(f"*{suffix}"):
            self.copy_file(str(module), str(package / module.name))


setup(
    # CMake determines the modules. Declaring one extension makes this a platform wheel.
    ext_modules=[Extension("regkernels._cpu_baseline", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)

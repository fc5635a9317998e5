"""A wheel built from the sdist works outside the source tree. Requires the package index."""

import subprocess
import sys
import zipfile

import pytest

from .support.backends import ROOT


@pytest.mark.slow
def test_wheel_built_from_sdist_runs(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert {path.name.partition("-")[0] for path in (tmp_path / "site").iterdir()} == {"regkernels"}
    assert (tmp_path / "site/regkernels/_triton/dropout.py").exists()
    program = "import regkernels.__main__ as m; print(m.__file__); raise SystemExit(m.main())"
    command = [sys.executable, "-c", program]
    output = subprocess.check_output(command, cwd=tmp_path / "site", text=True)
    assert output.startswith(str(tmp_path)) and "triton matches the reference" in output

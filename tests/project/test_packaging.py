"""Installed outside the checkout, the package holds its kernels and trains."""

import shutil
import subprocess
import sys

import pytest
import torchrun
from torchrun import ROOT

pytestmark = pytest.mark.slow

PIP = sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"
TRAIN_FROM = """
import os, syncnorm, train
assert syncnorm.__file__.startswith(os.environ["SITE"]), syncnorm.__file__
train.main()
"""


def run(*command, cwd):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_installed_package_trains(device, source, tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    if source == "wheel":  # Through a source distribution.
        run(sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", cwd=project)
        (requirement,) = project.glob("dist/*-py3-none-any.whl")
    else:
        author = "-c", "user.name=test", "-c", "user.email=test@localhost"
        for arguments in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "All"]):
            run("git", *arguments, cwd=project)
        requirement = f"git+{project.as_uri()}"
    run(*PIP, "--target", site, requirement, cwd=tmp_path)

    def files(folder, pattern):
        return {path.relative_to(folder) for path in folder.rglob(pattern)}

    assert files(site / "syncnorm/kernels", "*.cu*") == files(ROOT / "kernels", "*.*")
    for pattern in ("*.py", "*.cpp", "*.h"):
        assert files(site / "syncnorm", pattern) == files(ROOT / "syncnorm", pattern)
    assert not (site / "kernels").exists()
    variables = {"PYTHONPATH": f"{site}:{ROOT / 'examples'}", "SITE": str(site)}
    for compiler in ["c++", "/no/compiler"] if device == "cuda" else ["/no/compiler"]:
        variables["SYNCNORM_CACHE_DIR"] = str(tmp_path / f"cache for {compiler.replace('/', ' ')}")
        variables |= {"CXX": compiler, "SYNCNORM_NATIVE": "1" if compiler == "c++" else "auto"}
        output = torchrun.run(device, 2, "-c", TRAIN_FROM, "--steps", 30, cwd=tmp_path, **variables)
        assert float(output.split("held-out accuracy: ")[1].split("%")[0]) > 50
        assert ("on its Python interpreter" in output) == (device == "cuda" and compiler != "c++")

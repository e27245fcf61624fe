"""The wheel and a git URL each give a working install, away from the checkout."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import mxarray as mx

ROOT = Path(__file__).parents[1]
NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(source):
    """Built from the sdist, so that both are checked."""
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    (file,) = (source / "dist").glob("*.whl")
    return file


def git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    settings = ("-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    run("git", *settings, "commit", "-m", "Add the project", cwd=source)
    return f"git+{source.as_uri()}"


def shipped_files(package):
    return {
        Path(folder, name).relative_to(package)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if not name.endswith(".pyc")
    }


@pytest.mark.parametrize("distribute", [wheel, git_url])
def test_installs_and_runs(distribute, tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=NOT_SOURCE)
    expected = shipped_files(source / "mxarray")
    requirement = distribute(source)

    prefix = tmp_path / "env"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    # Lends torch and pip. The .pth files of a lent folder are not read, so an editable mxarray stays out.
    (packages / "lent.pth").write_text("\n".join(site.getsitepackages()))
    flags = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--ignore-installed")
    run(python, "-m", "pip", "install", *flags, requirement, cwd=tmp_path)
    shutil.rmtree(source)

    installed = {path.name for path in packages.iterdir()} - {"lent.pth"}
    assert installed == {"mxarray", f"mxarray-{mx.__version__}.dist-info"}
    assert shipped_files(packages / "mxarray") == expected
    assert (packages / "mxarray" / "py.typed").is_file()

    where = run(python, "-c", "import mxarray.transforms as t; print(t.__file__)", cwd=tmp_path)
    assert Path(where.strip()).resolve().is_relative_to(packages.resolve())
    arguments = ("compare", "--recipe", "mxfp8", "--tokens", "64", "--repeats", "1")
    assert " dB" in run(prefix / "bin" / "mxarray", *arguments, cwd=tmp_path)

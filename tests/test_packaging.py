"""A wheel, a git URL and a folder each give a working install, with or without symbolic links."""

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


def folder(source):
    return source


def shipped_files(package):
    return {
        Path(folder, name).relative_to(package)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if not name.endswith(".pyc")
    }


@pytest.fixture
def source(tmp_path):
    """A copy of the checkout, with sub-packages that no list can know."""
    copy = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=NOT_SOURCE)
    for top in ("mxarray", "primitives", "transforms"):
        for package in (copy / top / "new", copy / top / "new" / "deeper"):
            package.mkdir()
            (package / "__init__.py").touch()
    return copy


def remove_links(source):
    """Leave a text file for each, as a zip file and `git -c core.symlinks=false clone` do."""
    for link in filter(Path.is_symlink, list((source / "mxarray").iterdir())):
        target = os.readlink(link)
        link.unlink()
        link.write_text(target)


def install(prefix, *requirement):
    """Install into a new environment, and return its folder of packages."""
    venv.create(prefix, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    # Lends torch and pip. The .pth files of a lent folder are not read, so an editable mxarray stays out.
    (packages / "lent.pth").write_text("\n".join(site.getsitepackages()))
    flags = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--ignore-installed")
    run(prefix / "bin" / "python", "-m", "pip", "install", "--no-compile", *flags, *requirement, cwd=prefix)
    return packages


@pytest.mark.parametrize(
    ("distribute", "links"), [(wheel, True), (wheel, False), (git_url, True), (folder, False)]
)
def test_installs_every_file_and_nothing_else(distribute, links, source, tmp_path):
    expected, prefix = shipped_files(source / "mxarray"), tmp_path / "env"
    if not links:
        remove_links(source)
    packages = install(prefix, distribute(source))
    shutil.rmtree(source)

    installed = {path.name for path in packages.iterdir()} - {"lent.pth"}
    assert installed == {"mxarray", f"mxarray-{mx.__version__}.dist-info"}
    assert shipped_files(packages / "mxarray") == expected
    assert (packages / "mxarray" / "py.typed").is_file()
    if distribute is folder:  # the others installed the same files
        arguments = ("compare", "--recipe", "mxfp8", "--tokens", "64", "--repeats", "1")
        assert " dB" in run(prefix / "bin" / "mxarray", *arguments, cwd=tmp_path)


PROBE = """
import importlib.util, mxarray.transforms.new.deeper as found
assert not any(map(importlib.util.find_spec, ["primitives", "transforms", "benchmarks"]))
print(found.__file__)
"""


@pytest.mark.parametrize("links", [True, False])
def test_an_editable_install_reads_the_checkout(links, source, tmp_path):
    if not links:
        remove_links(source)
    install(tmp_path / "env", "--editable", source)
    where = run(tmp_path / "env" / "bin" / "python", "-c", PROBE, cwd=tmp_path)
    assert Path(where.strip()).resolve().is_relative_to(source.resolve() / "transforms")


def test_python_started_in_a_checkout_without_links_imports_it(source):
    remove_links(source)
    where = run(sys.executable, "-c", "import mxarray.primitives as found; print(found.__file__)", cwd=source)
    assert Path(where.strip()).resolve().is_relative_to(source.resolve())

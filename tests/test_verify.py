"""`mxarray verify` and `mxarray doctor`, without an Ascend."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

from mxarray.cli import main, modes
from mxarray.primitives.backends import selection
from mxarray.primitives.backends.npu import Npu
from mxarray.primitives.backends.npu.chips import FEATURES, Capabilities, chip_of
from tests.cann.loader import wheel_folder


def verify(tmp_path, *arguments):
    status = main(["verify", "--json", str(tmp_path / "report.json"), *arguments])
    return status, json.loads((tmp_path / "report.json").read_text())


def test_the_cpu_passes_on_its_own_kernels(tmp_path):
    status, report = verify(tmp_path)
    assert (status, report["ok"], report["device"]) == (0, True, "cpu")
    assert {(check["status"], check["backend"]) for check in report["checks"]} == {("passed", "cpu")}


def test_one_wrong_code_is_caught(tmp_path, monkeypatch, capsys):
    cpu = selection.load("cpu")
    quantize = cpu.quantize

    def faulty(*arguments):
        results = quantize(*arguments)
        results[0].data[7, 3] ^= 1
        return results

    monkeypatch.setattr(cpu, "quantize", faulty)
    status, report = verify(tmp_path, "--only", "quantize mxfp4 from bfloat16")
    assert (status, report["ok"]) == (1, False)
    assert "data differs in 1 of" in report["checks"][0]["detail"] and "FAILED" in capsys.readouterr().out


def test_a_product_that_is_slightly_off_is_caught(tmp_path, monkeypatch):
    cpu = selection.load("cpu")
    product = cpu.grouped_matmul
    monkeypatch.setattr(cpu, "grouped_matmul", lambda *arguments: product(*arguments) * 1.002)
    status, report = verify(tmp_path, "--only", "product MXFP4:")
    assert status == 1
    assert all((check["status"] == "passed") == ("dense" in check["name"]) for check in report["checks"])


def test_a_gradient_that_is_rotated_back_and_slightly_off_is_caught(tmp_path, monkeypatch):
    cpu = selection.load("cpu")
    product = cpu.grouped_matmul
    monkeypatch.setattr(
        cpu, "grouped_matmul", lambda a, b, *rest: product(a, b, *rest) * {2: 1.03, 3: 1}[b.ndim]
    )
    status, report = verify(tmp_path, "--only", "project quartet, grouped")
    assert status == 1 and "dw differs" in report["checks"][0]["detail"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "npu"], "torch_npu is not installed"),
        (["--device", "abacus"], "cannot be used here"),
        (["--device", "meta"], "cannot be used here"),
        (["--only", "nothing"], "no check has"),
        (["--json", "no/such/folder.json"], "does not exist"),
    ],
)
def test_mistakes_get_one_line(arguments, message, capsys):
    assert main(["verify", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_doctor_lists_versions_and_modes(capsys):
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert f"torch {metadata.version('torch')}," in out and all(mode.name in out for mode in modes.MODES)


def test_doctor_explains_a_torch_npu_without_cann():
    env = {**os.environ, "PYTHONPATH": str(wheel_folder())}
    env.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)
    assert subprocess.run([sys.executable, "-c", "import torch"], env=env, capture_output=True).returncode
    result = subprocess.run(
        [sys.executable, "-m", "mxarray", "doctor"], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0 and "torch_npu 2.13.0" in result.stdout and "CANN" in result.stdout


def test_importing_mxarray_leaves_torch_npu_alone():
    program = "import sys, mxarray, mxarray.primitives.backends.npu; sys.exit('torch_npu' in sys.modules)"
    env = {**os.environ, "PYTHONPATH": str(wheel_folder()), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    assert subprocess.run([sys.executable, "-c", program], env=env).returncode == 0


def test_capabilities_follow_the_chip_and_the_release():
    names = ["Ascend950PR_9599", "Ascend910_9599", "Ascend910B3", "Ascend910_9391", "Ascend310P3"]
    assert [chip_of(name) for name in names] == ["950", "950", "A2", "A3", "Ascend310P3"]

    def reasons(*capabilities):
        return modes.refusals(Npu(Capabilities(*capabilities)), modes.MODES[0]).values()

    assert not any(reasons("950")) and not any(reasons("950", FEATURES - {"grouped scale rules"}))
    assert all("this chip is A3" in reason for reason in reasons("A3"))
    assert all("this torch_npu lacks" in reason for reason in reasons("950", frozenset()))

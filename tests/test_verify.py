"""`mxarray verify` and `mxarray doctor`, without an Ascend."""

import json
import os
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

from mxarray.cli import machine, main
from mxarray.cli.diagnosis import causes
from mxarray.primitives.backends import selection
from mxarray.primitives.backends.npu import Npu
from mxarray.primitives.backends.npu.chips import FEATURES, Capabilities, chip_of
from mxarray.testing import modes
from mxarray.testing.conformance import SUITES
from mxarray.testing.conformance.check import Check
from tests.cann.loader import wheel_folder


def verify(tmp_path, *arguments):
    status = main(["verify", "--json", str(tmp_path / "report.json"), *arguments])
    return status, json.loads((tmp_path / "report.json").read_text())


def test_the_cpu_passes_on_its_own_kernels(tmp_path):
    status, report = verify(tmp_path)
    assert (status, report["ok"], report["device"]) == (0, True, "cpu")
    assert {(check["status"], check["backend"]) for check in report["checks"]} == {("passed", "cpu")}


def spoil(monkeypatch, planner, change):
    """The CPU's planned calls return `change(result, *arguments)`."""
    cpu = selection.load("cpu")
    plan = getattr(cpu, planner)

    def faulty(*planned_for):
        run = plan(*planned_for)
        return lambda *arguments: change(run(*arguments), *arguments)

    monkeypatch.setattr(cpu, planner, faulty)


def test_one_wrong_code_is_caught(tmp_path, monkeypatch, capsys):
    def flip(results, *_):
        results[0].data[7, 3] ^= 1
        return results

    spoil(monkeypatch, "plan_quantize", flip)
    status, report = verify(tmp_path, "--only", "quantize mxfp4 from bfloat16")
    assert (status, report["ok"]) == (1, False)
    assert "data differs in 1 of" in report["checks"][0]["detail"] and "FAILED" in capsys.readouterr().out


def test_a_product_that_is_slightly_off_is_caught(tmp_path, monkeypatch):
    spoil(monkeypatch, "plan_product", lambda y, a, b, groups: y if groups is None else y * 1.002)
    status, report = verify(tmp_path, "--only", "product MXFP4:")
    assert status == 1
    assert all((check["status"] == "passed") == ("dense" in check["name"]) for check in report["checks"])


def test_a_gradient_that_is_rotated_back_and_slightly_off_is_caught(tmp_path, monkeypatch):
    spoil(monkeypatch, "plan_product", lambda y, a, b, groups: y * {2: 1.03, 3: 1}[b.ndim])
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
def test_mistakes_get_one_line(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["verify", *arguments]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Replaces the suites by one of the given functions, and works in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in list(SUITES):
        monkeypatch.setitem(SUITES, name, list)

    def plant(*functions):
        checks = [Check(f"check {i}", lambda *_, f=function: f()) for i, function in enumerate(functions)]
        monkeypatch.setitem(SUITES, "product", lambda: checks)

    return plant


def raising(error):
    def function(*_):
        raise error

    return function


def test_failures_with_one_cause_are_printed_once(plant, tmp_path, capsys):
    plant(*[lambda n=n: torch.ones(2, n) @ torch.ones(9, 2) for n in range(1, 6)], lambda: 1 / 0, list)
    status, report = verify(tmp_path)
    assert status == 1 and [check["status"] for check in report["checks"]] == ["failed"] * 6 + ["passed"]
    product, division = report["causes"]
    assert product["call"]["operator"] == "aten::mm" and division["call"] is None
    assert product["call"]["arguments"]["mat2"] == {
        "shape": [9, 2],
        "strides": [2, 1],
        "storage_offset": 0,
        "dtype": "float32",
        "device": "cpu",
        "npu_format": None,
    }
    out = capsys.readouterr().out
    assert out.count("cannot be multiplied") == 1 and f"torch {metadata.version('torch')}," in out
    assert "FAILED 5 checks: check 0; check 1; check 2; and 2 more" in out


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        (
            "[ERROR] 2026-01-05-11:03:55 (PID:161, RankID:-1)",
            "[ERROR] 2026-01-06-09:00:01 (PID:7, RankID:0)",
            True,
        ),
        ("shape [3, 128, 64] at 0x7f3a00", "shape [5,] at 0xdeadbeef", True),
        ("first at (1, 2): nan, not -1.5e-07", "first at (0,): 3, not inf", True),
        ("error code is 161002", "error code is 561103", False),
        ("EZ1001: float16", "EZ1001: float32", False),
        ("call aclnnMatmulV2 failed", "call aclnnMatmulV3 failed", False),
    ],
)
def test_what_tells_messages_apart(a, b, same):
    assert causes.same(causes.cause(a), causes.cause(b)) == same


def test_errors_outside_the_checks_do_not_stop_the_run(plant, tmp_path, monkeypatch):
    def broken():
        yield Check("early", lambda *_: None)
        raise OSError("no suite")

    plant(list)
    monkeypatch.setitem(SUITES, "quantize", broken)
    monkeypatch.setattr(machine, "device_name", raising(RuntimeError("no name")))
    monkeypatch.setattr(machine, "versions", raising(RuntimeError("no versions")))
    status, report = verify(tmp_path)
    assert status == 1 and [check["status"] for check in report["checks"]] == ["passed", "failed", "passed"]
    assert "no name" in report["device_name"] and "no versions" in report["versions"]["error"]
    assert report["causes"][0]["message"] == "OSError: no suite"


def test_a_failure_that_does_not_come_again_stays_a_failure(plant, tmp_path):
    divisors = [1, 0]
    plant(lambda: 1 / divisors.pop())
    status, report = verify(tmp_path)
    assert status == 1 and "did not fail again" in report["causes"][0]["note"]


def test_the_default_report_is_a_new_file_and_only_for_failures(plant, tmp_path, capsys):
    earlier = tmp_path / "mxarray-verify.json"
    earlier.write_text("mine")
    plant(list)
    assert main(["verify"]) == 0 and list(tmp_path.iterdir()) == [earlier]
    plant(lambda: 1 / 0)
    assert main(["verify"]) == 1 and earlier.read_text() == "mine"
    path = tmp_path / "mxarray-verify-2.json"
    assert str(path) in capsys.readouterr().out and not json.loads(path.read_text())["ok"]


def test_ctrl_c_keeps_the_results_so_far(plant, tmp_path, capsys):
    plant(list, raising(KeyboardInterrupt()), list)
    status, report = verify(tmp_path)
    assert (status, report["ok"], report["complete"], len(report["checks"])) == (130, False, False, 1)
    assert "stopped early, after 1 checks, in 'check 1'" in capsys.readouterr().out


def test_the_report_is_on_disk_while_a_check_runs(plant, tmp_path):
    seen = []
    plant(list, lambda: seen.append(json.loads((tmp_path / "report.json").read_text())))
    verify(tmp_path)
    assert len(seen[0]["checks"]) == 1 and seen[0]["running"]["result"]["name"] == "check 1"


CRASHING = """
import os, signal, sys, torch
from mxarray.cli import devices, main
from mxarray.testing.conformance import SUITES
from mxarray.testing.conformance.check import Check

def spoil(x):
    devices.synchronize = lambda _: 1 / 0
    return x.clone()

library = torch.library.Library("planted", "DEF")
library.define("spoil(Tensor x) -> Tensor")
library.impl("spoil", spoil, "CPU")
library.define("crash(Tensor x, int level=3) -> Tensor")
library.impl("crash", lambda *_: os.kill(os.getpid(), signal.SIGKILL), "CPU")
fine, fatal = lambda *_: None, lambda *_: torch.ops.planted.crash(torch.ones(5))
sticky = lambda *_: torch.ops.planted.spoil(torch.ones(5)) + 1
SUITES.clear()
SUITES["all"] = lambda: [Check("fatal", fatal), Check("sticky", sticky), Check("after", fine)]
sys.exit(main())
"""


def test_a_new_process_goes_on_after_a_crash_or_a_lost_device(tmp_path):
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    result = subprocess.run([sys.executable, "-c", CRASHING, "verify"], cwd=tmp_path, env=env)
    report = json.loads((tmp_path / "mxarray-verify.json").read_text())
    assert result.returncode == 1
    assert [check["status"] for check in report["checks"]] == ["failed", "failed", "passed"]
    crash, sticky = report["causes"]
    assert signal.strsignal(signal.SIGKILL) in crash["message"]
    assert (crash["call"]["operator"], crash["call"]["arguments"]["level"]) == ("planted::crash", 3)
    assert sticky["call"]["operator"] == "planted::spoil"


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

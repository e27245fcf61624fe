"""`mxarray compare --device npu`, and `mxarray verify` with faults planted in the double."""

import json
import threading

import pytest
import torch

import mxarray as mx
from mxarray.cli import devices, main
from mxarray.cli.diagnosis.watch import Watch
from mxarray.cli.layer import layer_around, synthetic_weights
from mxarray.testing.conformance import SUITES
from mxarray.testing.conformance.check import Check
from tests.cann.checks import Refusal
from tests.cann.signatures import ENTRY_POINTS
from tests.test_cli import row
from tests.test_compare_model import folder  # noqa: F401

on_950 = pytest.mark.chip("950")


@pytest.fixture
def verify(tmp_path):
    def run(only):
        status = main(["verify", "--device", "npu", "--only", only, "--json", str(tmp_path / "report.json")])
        return status, json.loads((tmp_path / "report.json").read_text())

    return run


@pytest.fixture
def plant(monkeypatch):
    """Runs `fault()` after each kernel whose name starts with `prefix`."""

    def plant(prefix, fault):
        for name, entry in list(ENTRY_POINTS.items()):
            if name.startswith(prefix):

                def kernel(entry=entry, **arguments):
                    entry.kernel(**arguments)
                    fault()

                monkeypatch.setitem(ENTRY_POINTS, name, entry._replace(kernel=kernel))

    return plant


def refuse():
    raise Refusal(f"planted fault at {id(threading.current_thread()):#x}")


@on_950
def test_a_fault_in_a_forward_pass_is_one_cause_with_descriptors(verify, plant, capsys):
    plant("QuantMatmul", refuse)
    status, report = verify("product MXFP8: dense")
    cause, tiled = report["causes"]  # NZ weights go to another entry point of the vendor's
    assert "WeightNz" in tiled["message"] and tiled["call"]["arguments"]["x2"]["npu_format"] == "FRACTAL_NZ"
    assert status == 1 and len(cause["checks"]) > 3 and "Ascend950" in report["device_name"]
    assert "error code is 161002" in cause["message"] and "planted fault" in cause["message"]
    call = cause["call"]
    assert (call["operator"], call["backward_of"]) == ("npu::npu_quant_matmul", None)
    assert cause["frame"].startswith("mxarray/primitives/backends/npu/")
    x1 = call["arguments"]["x1"]
    assert (x1["shape"][0], x1["strides"][1], x1["device"], x1["npu_format"]) == (192, 1, "npu:0", "ND")
    assert call["arguments"]["group_sizes"] == [1, 1, 32] and call["arguments"]["bias"] is None
    assert capsys.readouterr().out.count("planted fault") == 2


@on_950
def test_a_fault_in_a_backward_pass_is_found_on_its_thread(verify, plant):
    plant("GroupedMatmul", lambda: threading.current_thread() is threading.main_thread() or refuse())
    status, report = verify("project mxfp8,")
    assert status == 1 and [check["status"] for check in report["checks"]] == ["passed", "failed"]
    call = report["causes"][0]["call"]
    assert call["operator"] == "npu::npu_grouped_matmul" and call["backward_of"]
    assert call["arguments"]["x"][0]["shape"] and call["arguments"]["split_item"] == 2
    assert "backends/npu/" in call["stack"][0] and any("conformance/" in frame for frame in call["stack"])


def test_a_late_error_is_blamed_on_the_operator_that_launched_it(verify, plant, monkeypatch):
    pending = []

    def synchronize(_):
        if pending:
            pending.clear()
            raise RuntimeError("the stream failed")

    plant("GroupedMatmul", lambda: pending.append(True))
    monkeypatch.setattr(torch.npu, "synchronize", synchronize)
    _, report = verify("project int8,")
    assert [check["status"] for check in report["checks"]] == ["passed", "failed"]
    assert report["causes"][0]["call"]["operator"] == "npu::npu_grouped_matmul"


@on_950
def test_a_wrong_result_lists_the_vendors_operators(verify, monkeypatch):
    product = torch.ops.npu.npu_quant_matmul
    monkeypatch.setattr("torch_npu.npu_quant_matmul", lambda *args, **kwargs: product(*args, **kwargs) * 2)
    _, report = verify("project mxfp8, dense")
    (cause,) = report["causes"]
    assert cause["call"] is None and "y differs" in cause["message"]
    products = [call for call in cause["vendor_calls"] if call["operator"] == "npu::npu_quant_matmul"]
    assert [bool(call["backward_of"]) for call in products] == [False, True, True]
    assert all(call["operator"].startswith("npu::") and call["arguments"] for call in cause["vendor_calls"])


@on_950
@pytest.mark.parametrize(
    "name", ["layout NZ of mxfp4, c0 64", "mla bfloat16 weights, bfloat16", "quantize mxfp8 from bfloat16"]
)
def test_a_watched_check_passes_and_keeps_the_devices_tiles(name):
    check = next(check for check in SUITES[name.split()[0]]() if name in check.name)
    watch = Watch(torch.device("npu:0"), lambda _: None)
    with watch:
        check.run(torch.device("npu:0"), mx.backend("npu"))
    assert watch.vendor_calls and ("FRACTAL_NZ" in str(watch.vendor_calls) or "layout" not in name)


def test_a_lost_device_is_noted_when_there_is_no_new_process(verify, monkeypatch):
    monkeypatch.setitem(SUITES, "product", lambda: [Check("planted", lambda *_: 1 / 0)])
    monkeypatch.setattr(devices, "answers", lambda _: False)
    assert "no longer answers" in verify("planted")[1]["causes"][0]["note"]


@pytest.mark.filterwarnings("ignore::mxarray.FallbackWarning")
def test_compare_measures_a_layer_on_the_device(capsys, calls):
    options = ["compare", "--tokens", "64", "--repeats", "1", "--recipe", "int8"]
    assert main([*options, "--device", "npu"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("Device:      npu:0 (Ascend") and "against the mx.grouped_matmul step" in out
    assert "GroupedMatmul" in calls.kernels.names and min(row(out, "int8")["snr"]) > 30


def test_uploaded_weights_keep_their_memory_order():
    layer = layer_around(synthetic_weights(2, 8, 16), 4)
    assert layer.to(torch.device("npu")).w.stride() == layer.w.stride()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_compare_measures_a_model_against_float32_on_the_cpu(folder, tmp_path, capsys, calls, dtype):  # noqa: F811
    def report(*more):
        options = [
            "--model",
            str(folder),
            "--tokens",
            "24",
            "--recipe",
            "int8",
            "--json",
            str(tmp_path / "r"),
        ]
        assert main(["compare", *options, *more]) == 0
        return json.loads((tmp_path / "r").read_text())

    host, found = report("--dtype", "float32"), report("--device", "npu", "--dtype", dtype)
    assert (found["device"], found["exact_dtype"]) == ("npu:0", "float32")
    plain, int8 = found["results"]
    assert plain["kl"] < 1e-3 and plain["loss"] == pytest.approx(host["results"][0]["loss"], rel=0.02)
    assert int8["layers"] == pytest.approx(host["results"][1]["layers"], abs=3)
    assert "_grouped_mm" not in calls.names and "with mx.grouped_matmul" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["npu:1", "npu:99"])
def test_both_commands_refuse_a_missing_device_alike(name, capsys, tmp_path):
    assert main(["compare", "--device", name]) == 2
    assert main(["verify", "--device", name, "--json", str(tmp_path / "report.json")]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert all(line.startswith(f"mxarray: error: --device {name} cannot be used") for line in (first, second))

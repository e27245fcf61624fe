"""Loading the backend, what it refuses, and what the command line says of it."""

import json

import pytest
import torch

import mxarray as mx
from benchmarks import cuda as benchmark
from benchmarks import harness
from mxarray.cli import machine, main, verify
from mxarray.cli.arguments import CommandError
from mxarray.primitives.backends import selection
from mxarray.primitives.backends.cuda import refusals
from tests.cuda import planning
from tests.cuda.planning import blank
from tests.helpers import run_python

GROUPS = mx.Groups.from_counts([20, 44])


def test_triton_is_needed_only_by_this_backend():
    program = """
import sys, torch, mxarray as mx
assert "triton" not in sys.modules
sys.modules["triton"] = None
try:
    with mx.backend("cuda"):
        mx.quantize(torch.ones(32), mx.mxfp8)
except ImportError as error:
    print(error)
"""
    assert "mxarray[cuda]" in run_python(program)


def test_the_interpreter_as_a_user_switches_it_on():
    program = """
import torch, mxarray as mx
x = torch.randint(-99, 99, (8, 40)).bfloat16()
def square(name):
    with mx.backend(name):
        q = mx.quantize(x, mx.mxfp4)
        return q @ q.mT
print(torch.equal(square("cuda"), square("reference")))
"""
    assert run_python(program, TRITON_INTERPRET="1") == "True\n"


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: mx.quantize(x, mx.per_axis(mx.int8)), "E8M0 or E4M3 scales"),
        (lambda x: mx.quantize(x, mx.Format(mx.hif8)), "a minifloat or an integer"),
        (lambda x: mx.quantize(x, mx.Format(mx.e4m3, 24)), "powers of two"),
        (lambda x: mx.quantize(x, mx.Format(mx.e4m3, 512)), "up to 256"),
        (lambda x: mx.quantize(x, mx.Format(mx.e4m3, "axis")), "got axis"),
        (lambda x: mx.quantize(x, mx.nvfp4, scale_rule="four_over_six"), "no scale rule"),
        (lambda x: mx.quantize(x.new_empty(2**31), mx.mxfp8), "axes of at most"),
        (lambda x: mx.quantize(x, mx.mxfp8, groups=GROUPS) @ x, "only in grouped_matmul"),
        (
            lambda x: mx.grouped_matmul(mx.quantize(x, mx.mxfp4, -2).mT, x.expand(2, 64, 64), GROUPS),
            "as rows",
        ),
    ],
)
def test_what_has_no_kernel_is_refused_with_a_reason(monkeypatch, call, reason):
    planning.record(monkeypatch)
    with mx.backend("cuda"), pytest.raises(mx.CapabilityError, match=reason):
        call(blank(64, 64))


@pytest.fixture
def card(monkeypatch):
    """Makes torch describe a card. Nothing can run on it."""
    empty = torch.empty
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "Stand-in")
    monkeypatch.setattr(torch, "empty", lambda *a, **k: empty(*a, **{**k, "device": "meta"}))


def test_an_old_card_is_refused(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert "got 7.5" in refusals.of_device.__wrapped__(torch.device("cuda"))


def test_doctor_says_that_the_kernels_are_opt_in_and_unproven(card, capsys):
    assert main(["doctor"]) == 0
    section = capsys.readouterr().out.partition("cuda: Stand-in")[2]
    rows = {line.split("  ")[0]: line for line in section.splitlines()}
    assert rows["NVFP4"].count("native") == 4 and "native" not in rows["A8W8 with zero points"]
    assert "mx.backend('cuda')" in section and "without a run on a real card" in section


def test_the_interpreter_does_not_pass_for_a_card(card, monkeypatch):
    monkeypatch.setattr(selection.load("cuda"), "device_type", "cpu")
    assert "TRITON_INTERPRET" in machine.cuda_problem(torch.device("cuda"))


def test_verify_checks_the_backend_that_is_asked_for(tmp_path, capsys):
    options = ["verify", "--only", "product MXFP4: dense, bias", "--json", str(tmp_path / "report.json")]
    assert main([*options, "--backend", "emulated"]) == 0
    assert json.loads((tmp_path / "report.json").read_text())["checks"][0]["backend"] == "emulated"
    assert main([*options, "--backend", "cuda"]) == 2
    assert "needs --device cuda" in capsys.readouterr().err


def test_verify_needs_usable_kernels_only_to_check_them(monkeypatch):
    card = torch.device("cuda")
    monkeypatch.setattr(machine, "cuda_problem", lambda _: None)
    assert verify._backend(None, card) == "cuda"
    monkeypatch.setattr(machine, "cuda_problem", lambda _: "no Triton")
    assert verify._backend("emulated", card) == "emulated"
    with pytest.raises(CommandError, match="no Triton"):
        verify._backend(None, card)


def test_verify_checks_the_kernels_and_not_the_reference(device, monkeypatch, tmp_path):
    if device.type == "cpu":
        monkeypatch.setattr(verify, "_backend", lambda *_: "cuda")

    def outcome():
        options = ["--device", str(device), "--only", "product MXFP4: dense, ragged, float32"]
        main(["verify", *options, "--json", str(tmp_path / "report.json")])
        (check,) = json.loads((tmp_path / "report.json").read_text())["checks"]
        return check["backend"], check["status"]

    assert outcome() == ("cuda", "passed")
    cuda = selection.load("cuda")
    product = cuda.matmul
    monkeypatch.setattr(cuda, "matmul", lambda *arguments: product(*arguments) * 1.002)
    assert outcome() == ("cuda", "failed")


def test_the_benchmark_says_when_there_is_no_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs an NVIDIA card"):
        benchmark.main()


def test_the_benchmark_builds_its_tables(device, monkeypatch):
    def once(options, **work):
        for function in work.values():
            function()
        return dict.fromkeys(work, 1.0)

    if device.type == "cpu":
        monkeypatch.setattr(benchmark, "DEVICE", device)
        monkeypatch.setattr(benchmark, "seconds", once)
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(benchmark, "RECIPES", ["nvfp4"])
    for measure in (benchmark.quantizing, benchmark.against_torchao, benchmark.training):
        report = measure(harness.Options(repeats=1, tiny=True))
        assert report.rows and {len(row) for row in report.rows} == {len(report.header)}

"""mx.gptq against the paper's own steps in float64, and the published figures."""

import numpy as np
import pytest
import torch

import mxarray as mx
from mxarray.core.torch_internals import tree_leaves
from tests.formats.own import Powers, if4, mx6
from tests.transforms.helpers import same

QUANTIZERS = {
    name: each if isinstance(each, mx.Quantizer) else mx.Quantizer(each)
    for name, each in {
        "int4": mx.per_block(mx.int4, 32),
        "int3 with zero points": mx.Quantizer(mx.per_axis(mx.int3), symmetric=False),
        "fp8 tiles": mx.per_block(mx.e4m3, (16, 32)),
        "per tensor": mx.per_tensor(mx.int6),
        "mxfp4": mx.mxfp4,
        "prescaled": mx.Quantizer(mx.mxfp4, prescale=0.75),
        "nvfp4": mx.nvfp4,
        "hif4": mx.hif4,
        "dual": mx.mxfp4_dual,
        "nf4": mx.per_block(mx.nf4, 64),
        "mx6": mx6,
        "if4": if4,
        "own element": mx.per_block(Powers(), 16),
    }.items()
}
every_quantizer = pytest.mark.parametrize("name", QUANTIZERS)


@pytest.fixture(scope="module")
def problem():
    """The weight, inputs and covariance whose figures were measured with llm-compressor."""
    rng = np.random.default_rng(0)
    w, v = rng.standard_normal((128, 256), np.float32), np.linalg.qr(rng.standard_normal((256, 256)))[0]
    a = np.arange(1, 257)[:, None] ** -0.5 * v * np.exp(rng.standard_normal(256) / 2)
    x = rng.standard_normal((4096, 256), np.float32) @ a
    return [torch.from_numpy(each).float() for each in (w, x, a.T @ a)]


def error(values, w, covariance):
    return 1000 * float(((values - w) @ covariance * (values - w)).sum() / (w @ covariance * w).sum())


@pytest.mark.parametrize("format, figures", [(mx.nvfp4, [9.43, 3.79, 3.18]), (mx.mxfp4, [13.71, 5.51, 4.47])])
def test_the_published_errors(problem, format, figures):
    (w, x, covariance), turn = problem, mx.Hadamard(format.run)
    turned = turn.inverse(mx.gptq(w, x.T @ x, format, rotation=turn).dequantize())
    found = mx.quantize(w, format).dequantize(), mx.gptq(w, x.T @ x, format).dequantize(), turned
    assert [error(each, w, covariance) for each in found] == pytest.approx(figures, rel=0.02)


def test_it_takes_the_papers_steps(problem):
    w, x, _ = problem
    start, hessian = mx.quantize(w, mx.per_block(mx.int4, 32)), (x.T @ x).double()
    order = hessian.diagonal().argsort(descending=True)
    hessian = hessian[order][:, order] + 0.01 * hessian.diagonal().mean() * torch.eye(256)
    upper, rest = torch.linalg.cholesky(hessian.inverse(), upper=True), w.double()[:, order]
    for j, scale in enumerate(start.scales.repeat_interleave(32, -1).double().T[order]):
        rounded = (rest[:, j] / scale).round().clamp(-8, 7) * scale
        rest[:, j:] -= torch.outer((rest[:, j] - rounded) / upper[j, j], upper[j, j:])
    found = mx.gptq(w, x.T @ x, start.format)
    assert ((found.dequantize()[:, order] - rest).abs() < 1e-5).float().mean() > 0.99
    same(found.scales, start.scales)


@every_quantizer
@pytest.mark.parametrize("rule", [None, "mse"])
def test_an_identity_hessian_rounds_to_nearest(name, rule):
    w, quantizer = torch.randn(2, 20, 100).bfloat16(), QUANTIZERS[name].replace(scale_rule=rule)
    w[0, 0], w[1, :, :32] = 0, torch.arange(32) / 4
    same(*map(tree_leaves, (mx.gptq(w, 3 * torch.eye(100), quantizer), quantizer(w))))


@every_quantizer
def test_every_format_gains_and_the_weighted_search_gains_more(problem, name):
    (w, x, covariance), quantizer = problem, QUANTIZERS[name]
    results = (
        quantizer(w),
        *(mx.gptq(w, x.T @ x, quantizer.replace(scale_rule=rule)) for rule in (None, "mse")),
    )
    nearest, plain, searched = (error(q.dequantize(), w, covariance) for q in results)
    assert plain < 0.6 * nearest and searched < 1.03 * plain
    assert name != "nvfp4" or searched < 0.85 * plain


def test_experts_are_solved_each_by_itself(problem):
    w, x, _ = problem
    hessians, weights = torch.stack([x[:n].T @ x[:n] for n in (4096, 0, 9)]), torch.stack([w, -w, 3 * w])
    with pytest.warns(UserWarning, match=r"Hessians \[1\] are zero"):
        found = mx.gptq(weights, hessians, mx.nvfp4).dequantize()
    same(found[1], mx.quantize(-w, mx.nvfp4).dequantize())
    for n in (0, 2):
        assert (found[n] == mx.gptq(weights[n], hessians[n], mx.nvfp4).dequantize()).float().mean() > 0.98


def test_bad_hessians_never_give_zeros(problem):
    w, x, covariance = problem
    x = x * (torch.arange(256) >= 40)
    found, nearest = mx.gptq(w, x.T @ x, mx.mxfp4).dequantize(), mx.quantize(w, mx.mxfp4).dequantize()
    same(found[:, :40], nearest[:, :40])
    with pytest.warns(UserWarning, match="singular, so its damping is raised"):
        assert error(mx.gptq(w, x[:3].T @ x[:3], mx.mxfp4, damping=0).dequantize(), w, covariance) < 20
    with pytest.raises(ValueError, match="hessian must be finite"):
        mx.gptq(w, torch.full((256, 256), torch.inf), mx.mxfp4)
    with pytest.raises(ValueError, match="positive semi-definite"):
        mx.gptq(w, torch.eye(256) + 9 * torch.eye(256).flip(0), mx.mxfp4)
    with pytest.raises(ValueError, match=r"pass w\.mT"):
        mx.gptq(w.T, x.T @ x, mx.mxfp4)

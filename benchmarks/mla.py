"""The MLA prolog at DeepSeek-V3's sizes, against the same steps in plain torch."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import mxarray as mx
from benchmarks import harness
from mxarray.mla.modes import WEIGHT_MODES
from mxarray.testing.conformance.mla import sample_weights


def _plain(
    x: torch.Tensor, w: Any, caches: list[torch.Tensor], table: torch.Tensor, slots: torch.Tensor
) -> object:
    def rms(v: torch.Tensor, gamma: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.rms_norm(v.float(), v.shape[-1:], gamma.float(), 1e-5).bfloat16()

    def rope(v: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        even, odd = v[..., 0::2], v[..., 1::2]
        return (
            torch.cat([even, odd], -1) * table.float() + torch.cat([-odd, even], -1) * table.float()
        ).bfloat16()

    u, z = (rms(x @ w.dq, w.gamma_cq) @ w.uq_qr).view(len(x), len(w.uk), -1), x @ w.dkv_kr
    caches[0][slots], caches[1][slots] = rms(z[:, :512], w.gamma_ckv), rope(z[:, 512:], table)
    return torch.bmm(u[..., :128].transpose(0, 1), w.uk).transpose(0, 1), rope(u[..., 128:], table[:, None])


def _stepper(x: torch.Tensor, w: mx.MLAWeights, slots: int) -> Callable[[], None]:
    caches, table, first = (
        [mx.MLACache.paged(slots // 8, 8)],
        torch.rand(len(x), 64).bfloat16(),
        torch.arange(len(x)),
    )

    def step() -> None:
        caches[0] = mx.mla_prolog(x, w, caches[0], sin=table, cos=table, slots=first, donate=True)[1]

    return step


def speed(options: harness.Options) -> harness.Report:
    hidden, rows = options.size(7168), []
    w = sample_weights(hidden, options.size(1536), 2 if options.tiny else 128)
    for tokens in (1, 256):
        x, caches = (
            torch.randn(tokens, hidden).bfloat16(),
            [torch.zeros(256, width).bfloat16() for width in (512, 64)],
        )
        plain = functools.partial(
            _plain, x, w, caches, torch.rand(tokens, 64).bfloat16(), torch.arange(tokens)
        )
        repeats = options.repeats * 5 if tokens == 1 else min(options.repeats, 2)
        seconds = options._replace(repeats=repeats).time(
            torch=plain, **{mode: _stepper(x, w.quantize(mode), 256) for mode in WEIGHT_MODES}
        )
        base = seconds.pop("torch")
        first = harness.at_most(seconds.pop("bfloat16") / base, 1.1)
        rows.append(
            [
                str(tokens),
                harness.milliseconds(base),
                first,
                *(f"{value / base:.2f}x" for value in seconds.values()),
            ]
        )
    return harness.Report(
        "MLA prolog, over plain torch in bfloat16", ["tokens", "torch", *WEIGHT_MODES], rows
    )


def _allocated(step: Callable[[], None]) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


def donation(options: harness.Options) -> harness.Report:
    steps = {
        f"{slots:,}": _stepper(torch.randn(1, 1024).bfloat16(), sample_weights(), slots)
        for slots in (1000, 100_000)
    }
    seconds = options._replace(repeats=options.repeats * 20).time(**steps)
    rows = [
        [name, harness.milliseconds(seconds[name]), f"{_allocated(step):,}"] for name, step in steps.items()
    ]
    return harness.Report(
        "A donated decode step, H 1024, 2 heads", ["cached tokens", "time", "bytes allocated"], rows
    )


if __name__ == "__main__":
    harness.main(speed, donation)

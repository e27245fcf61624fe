"""The results of `mxarray compare --model` as text, JSON and a picture."""

import math
from pathlib import Path
from typing import Any

from mxarray.cli.arguments import CommandError
from mxarray.cli.model import AS_STORED, Report, Result
from mxarray.cli.table import table

_WORST = 3


def _worst(result: Result) -> str:
    lossy = sorted((snr, name) for name, snr in result.layers.items() if snr < math.inf)
    return ", ".join(f"{name} {snr:.1f} dB" for snr, name in lossy[:_WORST]) or "its forward pass is exact"


def _checkpoint_note(not_applied: list[str]) -> str:
    without = f", but without its {' and '.join(not_applied)}" if not_applied else ""
    return (
        "\nThe checkpoint is quantized. 'unquantized' has its decoded weights, and the recipes start from "
        f"those.\n'{AS_STORED}' has its packed weights and its activation scheme{without}."
    )


def text(report: Report) -> str:
    plain, others = report.results[0], [result for result in report.results if result.layers]
    rows = [
        [r.recipe, f"{r.loss:.4f}", f"{r.kl:.4f}", f"{r.seconds:.2f} s", f"{r.seconds / plain.seconds:.2f}x"]
        for r in report.results
    ]
    notes = [
        f"\nKL and SNR are against the unquantized {report.exact_dtype} model on the CPU.",
        f"Times are against the unquantized {report.dtype} model on {report.device}: {report.baseline}.",
    ]
    untiled = ", ".join(result.recipe for result in others if result.untiled)
    tiles = f"\n{untiled}: weights in 1 x 16 blocks, as they are served. Training uses 16 x 16 tiles."
    return "\n".join(
        [
            f"Model: {report.model}, {report.dtype}"
            + "".join(f"; {len(r.layers)} layers converted and frozen" for r in others[:1]),
            f"Text:  {report.tokens} tokens of {report.text}\n",
            table(["recipe", "loss", "KL", "forward", "vs unquantized"], rows),
            *([] if report.not_applied is None else [_checkpoint_note(report.not_applied)]),
            *([tiles] if untiled else []),
            *([] if report.device.startswith("cpu") else notes),
            "\nLoss and KL are in nats for each token."
            + " The worst layers, by SNR on their unquantized inputs:" * bool(others),
            *(f"{result.recipe}: {_worst(result)}" for result in others),
        ]
    )


def as_json(report: Report) -> Any:
    """JSON has no infinity, so the SNR of an exact layer is null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return report._asdict() | {"results": [finite(result._asdict()) for result in report.results]}


def new_figure(path: Path, size: tuple[int, int] = (11, 4)) -> Any:
    """Made before the long run, so that a mistake shows at once."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise CommandError("--plot needs matplotlib. Install mxarray's plot extra.") from error
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CommandError(f"--plot needs a .png, .svg or .pdf file, got {path}.")
    return Figure(figsize=size, layout="constrained")


def plot(report: Report, figure: Any, path: Path) -> None:
    divergence, layers = figure.subplots(1, 2, width_ratios=(1, 2))
    for number, result in enumerate(report.results[1:]):
        style = {"color": f"C{number}"}
        divergence.bar_label(divergence.barh(result.recipe, result.kl, **style), fmt="%.3g", padding=2)
        layers.plot(
            list(result.layers.values()), ".-" if number < 10 else "x--", label=result.recipe, **style
        )
    divergence.set(xlabel="KL divergence (nats a token)")
    divergence.margins(x=0.2)
    divergence.invert_yaxis()
    layers.set(xlabel="converted layer, in model order", ylabel="SNR (dB)")
    layers.locator_params(axis="x", integer=True)
    figure.legend(loc="outside right center", frameon=False)
    save(figure, report.model, path)


def save(figure: Any, title: str, path: Path) -> None:
    figure.suptitle(title, parse_math=False)
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise CommandError(f"cannot write --plot {path}: {error.strerror}.") from error

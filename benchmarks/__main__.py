"""Every benchmark, in one run."""

from benchmarks import (
    adaptive,
    decoding,
    elements,
    first_call,
    growth,
    harness,
    hierarchies,
    loading,
    mla,
    monitor,
    nvfp4,
    overhead,
    project,
    quantize,
    scaled,
    search,
)

if __name__ == "__main__":
    harness.main(
        quantize.against_copy,
        quantize.against_torchao,
        scaled.quantizing,
        scaled.integer_product,
        elements.quantizing,
        hierarchies.quantizing,
        hierarchies.projection,
        search.measure,
        nvfp4.measure,
        project.measure,
        adaptive.measure,
        decoding.measure,
        overhead.measure,
        monitor.measure,
        growth.measure,
        mla.speed,
        mla.donation,
        loading.measure,
        first_call.measure,
    )

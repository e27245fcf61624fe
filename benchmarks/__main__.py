"""Every benchmark, in one run."""

from benchmarks import first_call, harness, mla, nvfp4, project, quantize, scaled

if __name__ == "__main__":
    harness.main(
        quantize.measure,
        scaled.quantizing,
        scaled.integer_product,
        nvfp4.measure,
        project.measure,
        mla.speed,
        mla.donation,
        first_call.measure,
    )

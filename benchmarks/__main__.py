"""Every benchmark, in one run."""

from benchmarks import first_call, harness, project, quantize, scaled

if __name__ == "__main__":
    harness.main(
        quantize.measure, scaled.quantizing, scaled.integer_product, project.measure, first_call.measure
    )

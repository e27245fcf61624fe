"""Every benchmark, in one run."""

from benchmarks import first_call, harness, project, quantize

if __name__ == "__main__":
    harness.main(quantize.measure, project.measure, first_call.measure)

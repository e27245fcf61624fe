"""The checks of `mxarray verify`. A suite is a function that yields them."""

from mxarray.testing.conformance import mla, products, quantizers

SUITES = {
    "quantize": quantizers.quantize_checks,
    "dequantize": quantizers.dequantize_checks,
    "layout": quantizers.layout_checks,
    "product": products.product_checks,
    "project": products.project_checks,
    "mla": mla.mla_checks,
}

"""A sample of `sweep.py`, with one model for each way of reaching a weight."""

import pytest

from tests.nn import sweep

SAMPLE = {
    "gpt2": "converted",  # Conv1D
    "falcon": "converted",  # a subclass of Linear
    "llama4_text": "named",  # experts in bmm, and a router that is a subclass of Linear
    "dbrx": "named",  # experts as the rows of one matrix
    "jetmoe": "named",  # experts in a loop
    "jamba": "named",  # a parent reads the weight
    "longcat_flash": "named",
    "hunyuan_v1_moe": "named",  # a router within a module
    "xlnet": "named",  # einsum over 3-D weights that are no experts
}


@pytest.mark.parametrize("kind", SAMPLE)
def test_no_weight_is_left_in_floating_point_without_a_word(kind):
    outcome, details = sweep.check(sweep.build(kind))
    assert outcome == SAMPLE[kind], details
    assert kind == "xlnet" or not any(word in details for word in ("experts.mlp", "_proj", "goes into")), (
        details
    )

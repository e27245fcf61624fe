"""The projection tests of the CPU, with `mx.project` running on the device and their oracle on the host."""

import pytest

import mxarray as mx
from tests import test_projection as suite
from tests.test_projection import (  # noqa: F401
    test_a_transposed_view_gives_the_same_bits,
    test_an_empty_expert_gets_zeros_from_a_dirty_allocator,
    test_dense_inputs_have_any_leading_axes,
    test_each_slot_reaches_its_own_operand,
    test_every_recipe,
    test_mxfp8,
    test_no_block_spans_two_experts,
    test_no_tokens,
    test_odd_token_counts,
    test_rows_past_the_last_group_have_no_effect,
    test_six_different_quantizers,
)


@pytest.fixture(autouse=True)
def backend(monkeypatch, calls):
    project = mx.project
    monkeypatch.setattr(suite.mx, "project", lambda x, w, *rest: project(x.npu(), w.npu(), *rest).cpu())
    yield
    assert calls

"""What the owner of a card tries first."""

import copy
import re
from pathlib import Path

import pytest
import torch

import mxarray as mx
from tests.helpers import assert_equal


def test_the_readme_runs_with_the_card_as_the_default_device(calls):
    names = {}
    with torch.device("npu"):
        for example in re.findall(
            r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.S
        ):
            exec(example, names)
    assert names["y"].is_npu and names["w"].grad.cpu().isfinite().all() and not calls.reads[:-1]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("mxfp8", torch.bfloat16), ("int8", torch.bfloat16), ("nvfp4", torch.float32)],
    ids=str,
)
def test_a_converted_mixture_of_experts_takes_a_training_step(name, dtype, calls):
    """In bfloat16, NVFP4's products are rounded twice, which moves many later 4-bit codes."""
    import transformers

    config = transformers.GraniteMoeConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_local_experts=4,
        num_experts_per_tok=2,
    )
    host, tokens = transformers.GraniteMoeForCausalLM(config).to(dtype), torch.randint(64, (2, 24))
    gradients = {}
    for device, plain in (("cpu", host), ("npu", copy.deepcopy(host).npu())):
        model = mx.nn.convert(plain, getattr(mx.recipes, name), exclude="lm_head")
        optimizer, weight = (
            torch.optim.AdamW(model.parameters()),
            model.model.layers[0].block_sparse_moe.experts.down_proj,
        )
        before = weight.detach().cpu().clone()
        torch.manual_seed(1)
        model(tokens.to(device), labels=tokens.to(device)).loss.backward()
        optimizer.step()
        gradients[device] = weight.grad.cpu().float()
        assert not torch.equal(weight.detach().cpu(), before)
    assert sum(call.name.startswith("GroupedMatmul") for call in calls.kernels) == 6
    assert (gradients["npu"] - gradients["cpu"]).norm() < 0.1 * gradients["cpu"].norm()


def test_new_group_sizes_in_the_same_tensor_are_seen():
    """Indices are kept for a step, so they must never outlive the sizes that they came from."""
    x, groups = torch.randn(70, 32), mx.Groups.from_counts([30, 40]).to("npu")
    for ends in ([30, 70], [5, 50], [33, 34]):
        groups.ends.copy_(torch.tensor(ends))
        q = mx.quantize(x.npu(), mx.nvfp4, -2, groups=groups)
        assert_equal(
            mx.dequantize(q).cpu(), mx.dequantize(mx.quantize(x, mx.nvfp4, -2, groups=groups.to("cpu")))
        )
        groups = q.groups

"""`mx.optim.AdamW`, against torch's, torchao's and bitsandbytes' optimizers."""

import copy

import bitsandbytes
import pytest
import torch
import torchao.optim
import transformers

import mxarray as mx
from tests.optim.runs import SHAPES, assert_same, error, gaussian_gradients, run


class Cubes(mx.Element):
    bits = 6

    def value(self, code):
        return (code - 31.5) ** 3


def parameters(dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape).to(dtype)) for shape in SHAPES]


def step(optimizer, seed):
    torch.manual_seed(seed)
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = torch.randn(param.shape).to(param.dtype)
    optimizer.step()


@pytest.mark.parametrize("backend", [None, "reference"])
def test_unquantized_it_is_torch_with_groups_and_a_scheduler(backend):
    results = []
    for make, options in ((torch.optim.AdamW, {}), (mx.optim.AdamW, {"moments": None})):
        params = parameters()
        groups = [{"params": params[:6], "weight_decay": 0.3}, {"params": params[6:], "eps": 0.1}]
        optimizer = make(groups, betas=(0.8, 0.95), **options)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        for seed in range(8):
            with mx.backend(backend):
                step(optimizer, seed)
            scheduler.step()
        results.append((params, optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6, check_dtype=False)


def test_8_bits_are_as_accurate_as_bitsandbytes_and_torchao_in_a_quarter_of_the_bytes():
    others = [bitsandbytes.optim.AdamW8bit, torchao.optim.AdamW8bit]
    gaussian, generator = gaussian_gradients(), torch.Generator().manual_seed(0)
    heavy_tailed = (gaussian * torch.randn(gaussian.shape, generator=generator).exp())[:25, :8]
    for grads in (heavy_tailed * torch.randn(8, 1024, generator=generator).exp(), gaussian):
        exact, (found, optimizer) = run(torch.optim.AdamW, grads)[0], run(mx.optim.AdamW, grads)
        with torch.compiler.set_stance("force_eager"):
            assert error(found, exact) < min(error(run(make, grads)[0], exact) for make in others)
    assert error(found, exact) < 4.05e-4
    assert sum(t.nbytes for t in optimizer.state_dict()["state"][0].values()) < 0.27 * 8 * found.numel()


def test_4_bits_converge_where_nvfp4_diverges():
    grads = gaussian_gradients()
    exact = run(torch.optim.AdamW, grads)[0]
    assert error(run(mx.optim.AdamW, grads, moments="4bit")[0], exact) < 7.08e-2  # torchao's AdamW4bit
    assert error(run(mx.optim.AdamW, grads, moments=mx.nvfp4)[0], exact) > 10

    def final_loss(moments):
        torch.manual_seed(0)
        layer, truth, sizes = torch.nn.Linear(64, 64), torch.randn(64, 64) / 8, torch.randn(64).exp()
        optimizer = mx.optim.AdamW(layer.parameters(), lr=1e-2, moments=moments)
        for _ in range(150):
            x = torch.randn(32, 64) * sizes
            optimizer.zero_grad()
            (loss := (layer(x) - x @ truth).square().mean()).backward()
            optimizer.step()
        return loss.item()

    assert final_loss("4bit") < 0.1 and not final_loss(mx.nvfp4) < 100  # it starts above 1


MOMENTS = [
    "8bit",
    "4bit",
    None,
    (mx.nvfp4, None),
    (mx.per_block(Cubes(), 24), "8bit"),
    (mx.hif4, mx.Quantizer(mx.per_tensor(mx.e5m2), rounding="stochastic")),
    (mx.Quantizer(mx.per_axis(mx.int8), symmetric=False), mx.per_block(mx.ue5m3, 32)),
]


@pytest.mark.parametrize("moments", MOMENTS, ids=range(len(MOMENTS)))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_saved_state_resumes_bit_for_bit(moments, dtype, tmp_path):
    params = parameters(dtype)
    optimizer = mx.optim.AdamW(params, lr=0.01, moments=moments, key=mx.random.key(5))
    step(optimizer, 0)
    starts = [copy.deepcopy(params) for _ in range(2)]
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    mx.save(tmp_path / "state.safetensors", optimizer.state_dict())
    step(optimizer, 1)
    states = torch.load(tmp_path / "state.pt"), mx.load(tmp_path / "state.safetensors")
    for start, state in zip(starts, states, strict=True):
        resumed, untouched = mx.optim.AdamW(start, moments=moments), copy.deepcopy(state)
        resumed.load_state_dict(state)
        step(resumed, 1)
        assert_same((start, resumed.state_dict(), state), (params, optimizer.state_dict(), untouched))


def test_the_saved_form_of_the_presets_stays_as_released():
    weight, optimizer = run(mx.optim.AdamW, torch.ones(1, 64, 8, 5, 5))
    saved = optimizer.state_dict()
    assert {name: (t.dtype, tuple(t.shape)) for name, t in saved["state"][0].items()} == {
        "step": (torch.int64, ()),
        **dict.fromkeys(["exp_avg_data", "exp_avg_sq_data"], (torch.uint8, (64, 200))),
        **dict.fromkeys(["exp_avg_scales", "exp_avg_sq_scales"], (torch.float32, (64, 2))),
    }
    assert saved["param_groups"][0]["moments"] == (
        "8 bits, block 128, outer None, values 3328d735; 8 bits, block 128, outer None, values cbd4002d"
    )
    assert mx.optim.AdamW([weight], moments="4bit").state_dict()["param_groups"][0]["moments"] == (
        "4 bits, block 64, outer None, values 7e4493bf; 4 bits, block 64, outer None, values bad3a8bc"
    )


def test_it_takes_over_from_torch():
    grads = gaussian_gradients(6)
    weight, theirs = run(torch.optim.AdamW, grads[:5])
    weight = torch.nn.Parameter(weight)
    ours = mx.optim.AdamW([weight])
    ours.load_state_dict(theirs.state_dict())
    weight.grad = grads[5]
    ours.step()
    assert ours.state[weight]["exp_avg_data"].dtype == torch.uint8
    assert error(weight.detach(), run(torch.optim.AdamW, grads)[0]) < 1e-5


@pytest.mark.slow
def test_the_trainer_resumes_bit_for_bit(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = torch.randint(99, (8, 12), generator=torch.Generator().manual_seed(0))

    def train(folder, checkpoint=None):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, **sizes)).bfloat16()
        options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "warmup_steps": 1}
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **options),
            train_dataset=[{"input_ids": row, "labels": row} for row in ids],
            optimizer_cls_and_kwargs=(mx.optim.AdamW, {"lr": 1e-2}),
        )
        trainer.train(checkpoint)
        return model.state_dict(), trainer.optimizer.state_dict()

    whole = train(tmp_path / "whole")
    assert "exp_avg_data" in whole[1]["state"][0]
    assert_same(train(tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-2")), whole)


@pytest.mark.parametrize("moments", ["8bit", "4bit", mx.mxfp8])
def test_zero_gradients_move_nothing_and_a_nan_spoils_only_its_block(moments):
    grads = torch.zeros(3, 16, 256)
    assert not run(mx.optim.AdamW, grads, moments=moments)[0].any()
    grads[0, 0, 0], grads[0, 1, 200], grads[:, 2:], grads[:, 3] = torch.nan, torch.inf, 1, 1e-30
    weight = run(mx.optim.AdamW, grads, moments=moments)[0]
    assert weight[0, 0].isnan() and weight[1, 200].isnan()
    assert not weight[0, 128:].any() and not weight[1, :128].any()
    torch.testing.assert_close(weight[2:], run(torch.optim.AdamW, grads)[0][2:], rtol=0.1, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"eco": True}])
def test_steps_below_the_spacing_of_16_bits_add_up(dtype, options):
    def mean_after(**options):
        weight = torch.nn.Parameter(torch.full((64, 128), -3.0, dtype=dtype))
        optimizer = mx.optim.AdamW([weight], lr=4e-4, weight_decay=0, **options)
        weight.grad = torch.ones_like(weight)
        for _ in range(50):
            optimizer.step()
        return weight.double().mean().item()

    assert mean_after(rounding="nearest") == -3
    assert mean_after(**options) == pytest.approx(-3.02, abs=1e-3)


def test_strided_frozen_and_unused_parameters_and_a_closure():
    plain, frozen = torch.nn.Parameter(torch.randn(96, 64)), torch.nn.Parameter(torch.ones(3), False)
    strided = torch.nn.Parameter(plain.detach().T.contiguous().T)
    optimizer = mx.optim.AdamW([plain, strided, frozen], lr=torch.tensor(0.1))

    def closure():
        (loss := plain.sin().sum() + strided.sin().sum()).backward()
        return loss

    stale = plain.square().sum()
    assert optimizer.step(closure).ndim == 0
    assert torch.equal(plain, strided) and frozen not in optimizer.state
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moments": "fp8"}, "'8bit', '4bit'"),
        ({"moments": mx.e4m3}, "mx.per_block"),
        ({"moments": mx.per_block(mx.ue5m3, 32)}, "needs negative values"),
        ({"lr": -1}, "lr must be from 0"),
        ({"betas": (0.9, 1)}, "below 1"),
        ({"betas": (0, 0.9), "eco": True}, "above 0"),
        ({"rounding": "eco"}, "'stochastic', 'nearest'"),
        ({"key": 3}, "mx.random.key"),
        ({"amsgrad": True}, "no option amsgrad"),
        ({"params": [torch.ones(2, dtype=torch.float64, requires_grad=True)]}, "float32, bfloat16"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mx.optim.AdamW([{"params": parameters(), **options}])


def test_a_state_that_does_not_fit_is_refused():
    weight, optimizer = run(mx.optim.AdamW, torch.ones(1, 64, 128))
    with pytest.raises(ValueError, match="Pass the moments="):
        mx.optim.AdamW([weight], moments=mx.per_block(mx.e4m3, 128)).load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="in the same order"):
        mx.optim.AdamW([torch.ones(128, 64)]).load_state_dict(optimizer.state_dict())
    for moments in ("4bit", mx.per_block(mx.e4m3, 128)):
        optimizer.param_groups[0]["moments"] = moments
        with pytest.raises(ValueError, match="make a new optimizer"):
            optimizer.step()

"""Write `files/` with msmodelslim's own quantizers and saver, from the tiny model in `files/float`.

The tests do not need that package. To write the files again, install msmodelslim 26.1.0 with pygtrie,
easydict, einops and wcmatch, and run `python tests/saving/generate.py`.
"""

import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from msmodelslim.core.quant_service.modelslim_v1.save.ascendv1 import AscendV1Config, AscendV1Saver
from msmodelslim.core.quantizer.linear import LinearQConfig, LinearQuantizer
from msmodelslim.model import IModel

FILES = Path(__file__).parent / "files"


def spec(dtype, scope, symmetric=True):
    return {"dtype": dtype, "scope": scope, "symmetric": symmetric, "method": "minmax"}


TOKENS, CHANNELS = spec("int8", "per_token"), spec("int8", "per_channel")
FP8, FP4 = spec("mxfp8", "per_block"), spec("mxfp4", "per_block")
STATIC, DYNAMIC = (spec("int8", "per_tensor", False), CHANNELS), (TOKENS, CHANNELS)
W4A8 = TOKENS, spec("int4", "per_channel")
# The inputs and weights of the attention, and of the MLP.
CASES = {
    "int8": (STATIC, DYNAMIC),
    "int8_bfloat16": (DYNAMIC, STATIC),
    "int4": (W4A8, W4A8),
    "mxfp8": ((FP8, FP8), (FP8, FP4)),
    "mxfp4": ((FP4, FP4), (FP8, FP8)),
}


def write_float_model():
    sizes = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        num_hidden_layers=1, attention_bias=True, tie_word_embeddings=True, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    model.half().save_pretrained(FILES / "float")
    (FILES / "float" / "generation_config.json").unlink()


def write(name, attention, mlp):
    dtype = torch.bfloat16 if name.endswith("bfloat16") else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(FILES / "float", dtype=dtype)
    for layer, linear in list(model.named_modules()):
        if layer.endswith("_proj"):
            inputs, weights = mlp if ".mlp." in layer else attention
            quantizer = LinearQuantizer(LinearQConfig(act=inputs, weight=weights))
            quantizer.setup(linear.float())
            quantizer(torch.randn(4, linear.in_features) + 0.5)
            model.set_submodule(layer, quantizer.deploy())
    (FILES / name).mkdir()
    with tempfile.TemporaryDirectory() as empty:
        config = AscendV1Config(save_directory=str(FILES / name))
        saver = AscendV1Saver(model, config, mock.Mock(spec=IModel, model_path=empty))
        saver._global_torch_dtype_is_bf16 = dtype == torch.bfloat16
        saver.post_run()


if __name__ == "__main__":
    torch.manual_seed(0)
    shutil.rmtree(FILES, ignore_errors=True)
    write_float_model()
    for name, case in CASES.items():
        write(name, *case)

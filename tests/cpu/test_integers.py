"""The instructions for integer products, on this CPU, in their plain forms, and compiled for other CPUs."""

import pytest
import torch

from mxarray.primitives.backends.cpu.jit import compiler, integers
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.launch import launch
from mxarray.primitives.backends.cpu.jit.vector import I8, I16, I32

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_TABLE = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]


def _source(target):
    k, size = Kernel(), integers.vector_bytes(target)
    a, b = (k.load(k.argument(), I8, size) for _ in range(2))
    out, sums = k.argument(), k.constant(I32, 7, size // 4)
    results = (
        integers.look_up_bytes(target, _TABLE, a & 15),
        integers.byte_pairs(target, a, b),
        integers.plus_byte_quads(target, sums, a, b),
        integers.plus_word_pairs(target, sums, a.view(I16), b.view(I16)),
        integers.widened_pairs(target, b.view(I16)),
    )
    for row, result in enumerate(results):
        k.store(out + row * size, result)
    return k.finish()


@pytest.mark.parametrize("is_plain", [False, True])
def test_each_instruction_gives_exact_integers(is_plain):
    target = compiler.host()._replace(features="") if is_plain else compiler.host()
    size, generator = integers.vector_bytes(target), torch.Generator().manual_seed(0)
    a, b = (torch.randint(low, 128, (size,), generator=generator, dtype=torch.int8) for low in (0, -128))
    out = torch.zeros(5, size, dtype=torch.int8)
    launch([(compiler.kernel(_source, target), (a.data_ptr(), b.data_ptr(), out.data_ptr()))], 1, 0)

    def sums(terms, count):
        return terms.view(-1, count).sum(1).tolist()

    words = b.view(torch.int16).long()
    assert out[0].tolist() == [_TABLE[index & 15] for index in a.tolist()]
    assert out[1].view(torch.int16).tolist() == sums(a.long() * b, 2)
    assert (out[2].view(torch.int32) - 7).tolist() == sums(a.long() * b, 4)
    assert (out[3].view(torch.int32) - 7).tolist() == sums(a.view(torch.int16) * words, 2)
    assert out[4].view(torch.int32).tolist() == sums(words, 2)


@pytest.mark.parametrize(
    "target",
    [
        compiler.Target(_X86, "alderlake", "+sse2,+ssse3,+avx2,+avxvnni"),
        compiler.Target(_X86, "skylake-avx512", "+sse2,+ssse3,+avx2,+avx512bw"),
        compiler.Target(_X86, "znver4", "+sse2,+ssse3,+avx2,+avx512bw,+avx512vnni"),
        compiler.Target(_ARM, "generic", "+neon"),
        compiler.Target(_ARM, "generic", "+neon,+dotprod"),
    ],
    ids=lambda target: target.features,
)
def test_the_instructions_compile_for_other_cpus(target):
    assert compiler.object_code(_source(target), target)[:4] == b"\x7fELF"

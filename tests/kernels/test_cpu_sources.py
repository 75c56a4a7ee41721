"""Code for one instruction set stays in the isa_*.h headers, so that a port adds one header."""

import re

import pytest

from vlm_server.kernels.cpu.library import SOURCES

SPECIFIC = re.compile(
    r"""\b_(mm\d*|MM|tile)_\w+ | \b__m(mask)?\d+\w* | \w*intrin\.h | cpuid\.h | arm_neon\.h
    | \b__(AVX|AMX|SSE|FMA|ARM|x86|aarch64)\w* | __builtin_(cpu|ia32)_\w+
    | \bv[a-z\d]+(_[a-z]+)?_(bf|[fsu])(8|16|32|64)\b | \b\w+(8|16|32|64)x\d+_t\b
    | \basm\b(?!\ volatile\(""\ :::\ "memory"\))
    | (?<!%\ )\bLANES\ *[=!<>]=?\ *\d+ | \b(4|8|16)\ *[=!<>]=?\ *LANES\b""",
    re.VERBOSE,
)
SELECTION = re.compile(r'#(el)?if defined\(\w+\)\n#include "isa_\w+\.h"')


def specific_code(source):
    code = SELECTION.sub("", re.sub("//.*", "", source))
    return [match[0] for match in SPECIFIC.finditer(code)]


def test_only_the_isa_headers_depend_on_an_instruction_set():
    found = {path.name: specific_code(path.read_text()) for path in SOURCES.iterdir()}
    specific = {name: matches for name, matches in found.items() if matches}
    assert specific.keys() == {name for name in found if name.startswith("isa_")}, specific


@pytest.mark.parametrize(
    "planted",
    [
        "return _mm256_max_ps(a, b);",
        "_tile_zero(0);",
        "__m512i x;",
        "return vmaxq_f32(a, b);",
        "float32x4_t x;",
        "#ifdef __AVX512F__",
        "if (LANES == 8) return;",
        "return 16 != LANES;",
        'asm("pause");',
        '__builtin_cpu_is("amd")',
    ],
)
def test_the_search_finds_each_kind_of_specific_code(planted):
    assert specific_code(planted)

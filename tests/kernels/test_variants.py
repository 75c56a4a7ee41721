"""Which kernels a processor gets."""

import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from vlm_server.kernels.cpu import library

VARIANTS = "avx2", "avx512", "avx512_vnni", "avx512_bf16", "amx"
ZEN_3, SKYLAKE, ICE_LAKE, ZEN_4, SAPPHIRE_RAPIDS = map(library.FEATURES_BY_VARIANT.get, VARIANTS)


@pytest.mark.parametrize(
    ("features", "allowed", "best"),
    [
        (ZEN_3, False, "avx2"),
        (SKYLAKE, False, "avx512"),
        (ICE_LAKE, False, "avx512_vnni"),
        (ZEN_4, False, "avx512_bf16"),
        (SAPPHIRE_RAPIDS, True, "amx"),
        (SAPPHIRE_RAPIDS, False, "avx512_vnni"),
    ],
)
def test_the_fastest_that_the_system_allows_comes_first(monkeypatch, features, allowed, best):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    monkeypatch.setattr(library, "_may_use_amx", lambda: allowed)
    variants = library.runnable_variants()
    assert variants[0] == best
    assert ("amx" in variants) == allowed


@pytest.mark.parametrize("march", ["x86-64", "znver3", "sapphirerapids"])
def test_a_builders_own_march_changes_no_variants_layout(march):
    with mock.patch.dict(sys.modules, setuptools=mock.Mock()):
        flags = runpy.run_path(Path(__file__).parents[2] / "setup.py")["FLAGS_BY_VARIANT"]
    deciding = ["__AVX512F__", "__AVX512VNNI__", "__AVX512BF16__", "__AMX_BF16__"]
    for count, variant in enumerate(VARIANTS):
        command = "c++", f"-march={march}", *flags[variant], "-dM", "-E", "-xc++", "/dev/null"
        macros = subprocess.check_output(command, text=True).split()
        assert [name for name in deciding if name in macros] == deciding[:count]

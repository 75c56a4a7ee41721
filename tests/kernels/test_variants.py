"""Which kernels a processor gets."""

import platform
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args
from unittest import mock

import pytest

from vlm_server.kernels.choice import choose_backend
from vlm_server.kernels.cpu import features, library
from vlm_server.settings.settings import Settings

VARIANTS = "avx2", "avx512", "avx512_vnni", "avx512_bf16", "amx"
ZEN_3, SKYLAKE, ICE_LAKE, ZEN_4, SAPPHIRE_RAPIDS = map(library.FEATURES_BY_VARIANT.get, VARIANTS)


@pytest.mark.parametrize(
    ("has", "allowed", "best"),
    [
        (ZEN_3, False, "avx2"),
        (SKYLAKE, False, "avx512"),
        (ICE_LAKE, False, "avx512_vnni"),
        (ZEN_4, False, "avx512_bf16"),
        (SAPPHIRE_RAPIDS, True, "amx"),
        (SAPPHIRE_RAPIDS, False, "avx512_vnni"),
    ],
)
def test_the_fastest_that_the_system_allows_comes_first(monkeypatch, has, allowed, best):
    monkeypatch.setattr(features, "of_this_processor", lambda: dict.fromkeys(has, True))
    monkeypatch.setattr(library, "_path", lambda variant: variant)
    monkeypatch.setattr(library, "_may_use_amx", lambda: allowed)
    variants = library.runnable_variants()
    assert variants[0] == best
    assert ("amx" in variants) == allowed


@pytest.mark.parametrize(
    ("hwcap", "hwcap2", "implementer", "expected"),
    [
        pytest.param(0, 0, "0x41", [], id="Graviton 1"),
        pytest.param(1 << 20, 0, "0x41", ["neon"], id="Graviton 2"),
        pytest.param(1 << 20, 1 << 14, "0x41", ["neon"], id="BF16 without I8MM"),
        pytest.param(1 << 20, 3 << 13, "0x41", ["neon_bf16", "neon"], id="Graviton 3"),
        pytest.param(1 << 20, 3 << 13, "0x61", ["neon", "neon_bf16"], id="Apple M2"),
    ],
)
def test_an_arm_processors_variants(monkeypatch, hwcap, hwcap2, implementer, expected):
    cpuinfo = f"processor\t: 0\nCPU implementer\t: {implementer}\nCPU architecture: 8\n"
    has = features.of_arm_processor({16: hwcap, 26: hwcap2}, cpuinfo)
    monkeypatch.setattr(features, "of_this_processor", lambda: has)
    monkeypatch.setattr(library, "_path", lambda variant: variant)
    assert library.runnable_variants() == expected


def test_the_setting_and_the_build_know_every_variant():
    with mock.patch.dict(sys.modules, setuptools=mock.Mock()):
        platforms = runpy.run_path(Path(__file__).parents[2] / "setup.py")["FLAGS_BY_PLATFORM"]
    variants = set(library.FEATURES_BY_VARIANT)
    assert {variant for flags in platforms.values() for variant in flags} == variants
    choices = get_args(Settings.model_fields["cpu_kernels"].annotation)
    assert set(choices) == {"auto", "reference", *variants}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("march", ["x86-64", "znver3", "sapphirerapids"])
def test_a_builders_own_march_changes_no_variants_layout(march):
    with mock.patch.dict(sys.modules, setuptools=mock.Mock()):
        flags = runpy.run_path(Path(__file__).parents[2] / "setup.py")["FLAGS_BY_VARIANT"]
    deciding = ["__AVX512F__", "__AVX512VNNI__", "__AVX512BF16__", "__AMX_BF16__"]
    for count, variant in enumerate(VARIANTS):
        command = "c++", f"-march={march}", *flags[variant], "-dM", "-E", "-xc++", "/dev/null"
        macros = subprocess.check_output(command, text=True).split()
        assert [name for name in deciding if name in macros] == deciding[:count]


@pytest.mark.parametrize("kernels", ["auto", *library.runnable_variants()[-1:]])
def test_a_library_from_other_sources_is_refused(tmp_path, monkeypatch, kernels):
    monkeypatch.setattr(library, "SOURCES", shutil.copytree(library.SOURCES, tmp_path / "native"))
    choose_backend("bfloat16", kernels)
    with (library.SOURCES / "packed_linear.h").open("a") as file:
        file.write("// changed by a pull\n")
    with pytest.raises(ValueError, match=r"abi3\.so was built from another version.*pip install"):
        choose_backend("bfloat16", kernels)


def test_without_sources_only_a_library_with_no_digest_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "SOURCES", tmp_path / "not in a wheel")
    choose_backend("bfloat16", "auto")
    old, source = tmp_path / "old.so", 'extern "C" long lanes() { return 8; }'
    subprocess.run(["c++", "-shared", "-xc++", "-", "-o", old], input=source, text=True, check=True)
    monkeypatch.setattr(library, "_path", lambda _: str(old))
    with pytest.raises(ValueError, match=r"old\.so was built from another version"):
        choose_backend("bfloat16", "auto")

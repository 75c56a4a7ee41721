"""Builds the CPU kernels, once for each instruction set. All else is in pyproject.toml."""

import platform
import runpy
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("kernels/cpu/native")
ROOT = Path(__file__).parent
DIGEST = runpy.run_path(f"{ROOT}/vlm_server/kernels/cpu/digest.py")["source_digest"](ROOT / NATIVE)
# The compiler may not fuse a multiplication with an addition: it could do so for a lone row and
# not for a batch, and a token's result would then depend on its company.
COMMON = ["-std=c++20", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
COMMON += [f"-DSOURCE_DIGEST={DIGEST}"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
# Each rules out the later ones, since a -march in CXXFLAGS would change its layout of the weights.
FLAGS_BY_VARIANT = {
    # Without the last, GCC 12 keeps one of a tile's sums in memory.
    "avx2": [*AVX2, "-mno-avx512f", "-mno-amx-bf16", "-fira-loop-pressure"],
    "avx512": [*AVX512, "-mno-avx512vnni", "-mno-avx512bf16", "-mno-amx-bf16"],
    "avx512_vnni": [*VNNI, "-mno-avx512bf16", "-mno-amx-bf16"],
    "avx512_bf16": [*VNNI, "-mavx512bf16", "-mno-amx-bf16"],
    "amx": [*VNNI, "-mavx512bf16", "-mamx-tile", "-mamx-bf16", "-mamx-int8"],
}

libraries = [
    Extension(
        f"vlm_server.kernels.cpu._{variant}",
        sources=[str(NATIVE / "library.cpp")],
        depends=sorted(map(str, NATIVE.glob("*.h"))),
        extra_compile_args=[*COMMON, *flags],
        extra_link_args=["-pthread"],
        py_limited_api=True,  # they use no Python at all
    )
    for variant, flags in FLAGS_BY_VARIANT.items()
]
supported = (platform.system(), platform.machine()) == ("Linux", "x86_64")
setup(
    ext_modules=libraries if supported else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

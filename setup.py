"""Builds the CPU kernels, once for each instruction set. All else is in pyproject.toml."""

import platform
import runpy
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("kernels/cpu/native")
ROOT = Path(__file__).parent
DIGEST = runpy.run_path(f"{ROOT}/vlm_server/kernels/cpu/digest.py")["source_digest"](ROOT / NATIVE)
# Without -ffp-contract=off, the compiler might fuse a multiply and an add in the kernel for one row
# but not in the kernel for several, and a token's result would then depend on its batch.
COMMON = ["-std=c++20", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
# GCC 12's own AVX-512 headers trigger these warnings, with thousands of lines of output.
COMMON += ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]
COMMON += [f"-DSOURCE_DIGEST={DIGEST}"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
# Each variant disables the later instruction sets, because a -march in CXXFLAGS would otherwise
# change its weight layout.
X86_FLAGS = {
    # Without -fira-loop-pressure, GCC 12 keeps one of a tile's sums in memory.
    "avx2": [*AVX2, "-mno-avx512f", "-mno-amx-bf16", "-fira-loop-pressure"],
    "avx512": [*AVX512, "-mno-avx512vnni", "-mno-avx512bf16", "-mno-amx-bf16"],
    "avx512_vnni": [*VNNI, "-mno-avx512bf16", "-mno-amx-bf16"],
    "avx512_bf16": [*VNNI, "-mavx512bf16", "-mno-amx-bf16"],
    "amx": [*VNNI, "-mavx512bf16", "-mamx-tile", "-mamx-bf16", "-mamx-int8"],
}
# GCC's first scheduling pass would load a tile's operands early, and spill its sums. Its usual
# limit on inlining would leave a call for each vector's activation function.
NEON = ["-fno-schedule-insns", "--param=inline-unit-growth=100"]
ARM_FLAGS = {
    "neon": [*NEON, "-march=armv8.2-a+dotprod", "-mtune=neoverse-n1"],
    "neon_bf16": [*NEON, "-march=armv8.2-a+dotprod+bf16+i8mm", "-mtune=neoverse-v1"],
}
FLAGS_BY_PLATFORM = {("Linux", "x86_64"): X86_FLAGS, ("Linux", "aarch64"): ARM_FLAGS}
FLAGS_BY_VARIANT = FLAGS_BY_PLATFORM.get((platform.system(), platform.machine()), {})

libraries = [
    Extension(
        f"vlm_server.kernels.cpu._{variant}",
        sources=[str(NATIVE / "library.cpp")],
        depends=sorted(map(str, NATIVE.glob("*.h"))),
        extra_compile_args=[*COMMON, *flags],
        extra_link_args=["-pthread"],
        py_limited_api=True,  # the libraries do not use Python's C API at all
    )
    for variant, flags in FLAGS_BY_VARIANT.items()
]
setup(ext_modules=libraries, options={"bdist_wheel": {"py_limited_api": "cp311"}})

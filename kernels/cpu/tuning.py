"""The choices that change the CPU kernels' speed but never their results."""

from typing import NamedTuple

ZEN_5_FAMILY = 0x1A
# Non-temporal prefetches, which bypass the L3 cache, are used up to this many threads. More cores
# may have enough L3 cache to hold a small model's weights.
MAX_NON_TEMPORAL_THREADS = 4


class Processor(NamedTuple):
    """What the CPUID instruction reports. All ARM cores are ("ARM", 0)."""

    vendor: str
    family: int


class Tuning(NamedTuple):
    """One switch for each optional method, in the order of native/tuning.h.

    A non-temporal prefetch keeps weights out of AMD's L3 cache, so that they do not evict the KV
    cache and Python's data. AMX has its own matmul, and uses only `prefetch_outputs`.
    """

    # A matmul of at most one tile of rows reads the weights as one non-temporal stream. This
    # overrides the next two switches.
    non_temporal_tile: bool = False
    # A matmul of a single row reads three panels of weights at once, each sequentially. With AVX2,
    # so does a whole tile of W16A16 or W8A16 rows.
    three_streams: bool = True
    # The reads of `three_streams` use non-temporal prefetches.
    non_temporal_row: bool = False
    # Each thread packs its own copy of the rows, instead of reading another core's. That is done
    # for one tile on up to four threads, and otherwise for one row.
    private_tiles: bool = True
    # A matmul prefetches its output and residual before it needs them.
    prefetch_outputs: bool = True


def choose_tuning(variant: str, processor: Processor, threads: int) -> Tuning:
    """Returns the fastest known tuning. docs/cpu-kernels.md has the measured gains."""
    is_amd = processor.vendor == "AuthenticAMD"
    non_temporal = is_amd and threads <= MAX_NON_TEMPORAL_THREADS
    # With these kernels, Zen 5 reads memory fastest as one sequential stream.
    sequential = is_amd and processor.family >= ZEN_5_FAMILY and variant == "avx512_bf16"
    return Tuning(
        non_temporal_tile=non_temporal and sequential,
        # With AVX-512, Intel is faster with one stream that is prefetched across pages.
        three_streams=is_amd or variant in ("avx2", "neon", "neon_bf16"),
        non_temporal_row=non_temporal,
    )

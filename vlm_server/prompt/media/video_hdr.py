"""Maps HDR and wide-gamut video to sRGB, through a 3D lookup table."""

import numpy as np
from numpy.typing import NDArray
from PIL.ImageFilter import Color3DLUT

# Transfer functions and primaries have their numbers from ITU-T H.273.
PQ, HLG = 16, 18
BT2020_TO_SRGB = [
    [1.6605, -0.5876, -0.0728],
    [-0.1246, 1.1329, -0.0083],
    [-0.0182, -0.1006, 1.1187],
]
P3_TO_SRGB = [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]]
TO_SRGB = {9: BT2020_TO_SRGB, 11: P3_TO_SRGB, 12: P3_TO_SRGB}
UNSPECIFIED, BT2020 = 2, 9
BT2020_LUMA = [0.2627, 0.6780, 0.0593]
REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
KNEE = 0.6  # light up to this part of reference white is kept, and brighter light is compressed
GRID = 52  # the lookup table's points per channel: every fifth 8-bit level

Colours = NDArray[np.float64]  # [count, RGB]


def srgb_table(transfer: int, primaries: int) -> Color3DLUT | None:
    """Returns a lookup table from this colour space to sRGB, or None if none is needed."""
    is_hdr = transfer in (PQ, HLG)
    if is_hdr and primaries == UNSPECIFIED:
        primaries = BT2020
    if not is_hdr and primaries not in TO_SRGB:
        return None
    signal = np.indices((GRID,) * 3).reshape(3, -1)[::-1].T / (GRID - 1)  # red changes fastest
    if is_hdr:
        light = (_pq_nits if transfer == PQ else _hlg_nits)(signal) / REFERENCE_WHITE_NITS
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    if primaries in TO_SRGB:
        light = np.einsum("ij,nj->ni", TO_SRGB[primaries], light)
    light = (_compressed(light) if is_hdr else light).clip(0, 1)
    srgb = np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)
    return Color3DLUT(GRID, np.ascontiguousarray(srgb, np.float32))


def _pq_nits(signal: Colours) -> Colours:
    """The EOTF of SMPTE ST 2084."""
    power = signal ** (1 / 78.84375)
    ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
    nits: Colours = 10_000 * ratio ** (1 / 0.1593017578125)
    return nits


def _hlg_nits(signal: Colours) -> Colours:
    """The EOTF of ITU-R BT.2100, for a display of 1,000 nits."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    nits: Colours = 1000 * scene * (scene * BT2020_LUMA).sum(1, keepdims=True) ** 0.2
    return nits


def _compressed(light: Colours) -> Colours:
    """Reinhard's curve above the knee, for each channel."""
    excess = (light - KNEE).clip(0) / (1 - KNEE)
    shown: Colours = np.minimum(light, KNEE) + (1 - KNEE) * excess / (1 + excess)
    return shown

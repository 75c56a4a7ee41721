"""The product of two tiles, for attention and for linear layers."""

import triton
import triton.language as tl


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Multiplies tiles. float32 uses IEEE precision, since the default is TF32."""
    return tl.dot(left, right, acc, "ieee" if left.dtype == tl.float32 else None)

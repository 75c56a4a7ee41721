"""Where the NKI library's kernels apply. Each method gives the reason against one, or ""."""

from dataclasses import dataclass

PARTITION = 128  # a NeuronCore's tile; widths and attention's rows come in whole ones
DECODE_ROWS = 128  # up to here a kernel may take its decode form, which splits the width by core
WIDEST_INPUT = 24_576
WIDEST_OUTPUT = 4096
MOST_HEADS = 512
MOST_KEYS = 131_072


@dataclass(frozen=True)
class NkiLimits:
    switched_on: frozenset[str]
    dtype: str
    cores: int

    def qkv(self, rows: int, width: int, outputs: int) -> str:
        if obstacle := self._any_kernel("qkv") or self._width(rows, width):
            return obstacle
        if outputs > WIDEST_OUTPUT:
            return f"a rank's {outputs} outputs are above {WIDEST_OUTPUT}; raise the degree"
        odd = self.cores > 1 and 1 < rows <= DECODE_ROWS and rows % 2
        return "two cores cannot share an odd number of rows" if odd else ""

    def mlp(self, rows: int, width: int, inner: int) -> str:
        if obstacle := self._any_kernel("mlp") or self._width(rows, width):
            return obstacle
        if rows > 96 and inner > WIDEST_OUTPUT:  # from here on it takes its prefill form
            return f"a rank's inner width of {inner} is above {WIDEST_OUTPUT}; raise the degree"
        return ""

    def attention(self, rows: int, keys: int, heads: int, head_dim: int) -> str:
        """`rows` are one sequence's."""
        if obstacle := self._any_kernel("attention"):
            return obstacle
        if rows == 1:
            return "the kernel is for prefill"
        if rows % PARTITION:
            return f"the bucket is no multiple of {PARTITION}"
        if head_dim > PARTITION:
            return f"a head of {head_dim} is wider than {PARTITION}"
        if heads > MOST_HEADS or keys > MOST_KEYS:
            return f"the kernel takes at most {MOST_HEADS} heads and {MOST_KEYS} keys"
        return ""

    def _any_kernel(self, kernel: str) -> str:
        if kernel not in self.switched_on:
            return "it is switched off"
        return "" if self.dtype == "bfloat16" else "the kernel would round to bfloat16"

    def _width(self, rows: int, width: int) -> str:
        unit = PARTITION * (self.cores if rows <= DECODE_ROWS else 1)
        if width % unit:
            return f"a width of {width} is no multiple of {unit}"
        return f"a width of {width} is above {WIDEST_INPUT}" if width > WIDEST_INPUT else ""

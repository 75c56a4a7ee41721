"""The shapes and dtypes that the NKI library's kernels accept."""

from dataclasses import dataclass

PARTITION = 128  # a NeuronCore's tile size; hidden sizes and attention rows are multiples of it
# Up to this many rows, a kernel may use its decode variant, which splits the hidden dimension
# between the cores.
DECODE_ROWS = 128
MAX_INPUTS = 24_576
MAX_OUTPUTS = 4096
MAX_HEADS = 512
MAX_KEYS = 131_072
ADVICE = "raise the tensor-parallel size"


def padded_rows(rows: int) -> int:
    """Returns the rows that a vision bucket is padded to for the attention kernel."""
    return rows + -rows % PARTITION


@dataclass(frozen=True)
class NkiLimits:
    """Each method returns why its kernel cannot take a shape, or an empty string if it can."""

    enabled: frozenset[str]
    dtype: str
    cores: int

    def why_not_qkv(self, rows: int, hidden_size: int, outputs: int, has_clamps: bool) -> str:
        if reason := self._check_enabled("qkv") or self._check_input(rows, hidden_size, has_clamps):
            return reason
        if outputs > MAX_OUTPUTS:
            return f"a rank's {outputs} outputs are above {MAX_OUTPUTS}; {ADVICE}"
        odd = self.cores > 1 and 1 < rows <= DECODE_ROWS and rows % 2
        return "two cores cannot share an odd number of rows" if odd else ""

    def why_not_mlp(
        self, rows: int, hidden_size: int, intermediate_size: int, has_clamps: bool
    ) -> str:
        if reason := self._check_enabled("mlp") or self._check_input(rows, hidden_size, has_clamps):
            return reason
        if rows > 96 and intermediate_size > MAX_OUTPUTS:  # a limit of the prefill variant
            return f"a rank's MLP size of {intermediate_size} is above {MAX_OUTPUTS}; {ADVICE}"
        return ""

    def why_not_attention(self, rows: int, keys: int, heads: int, head_dim: int) -> str:
        """Checks the attention kernel for one sequence with `rows` queries."""
        if reason := self._check_enabled("attention"):
            return reason
        if rows == 1:
            return "the kernel is for prefill"
        if rows % PARTITION:
            return f"the bucket is no multiple of {PARTITION}"
        if head_dim > PARTITION:
            return f"a head of {head_dim} is wider than {PARTITION}"
        if heads > MAX_HEADS or keys > MAX_KEYS:
            return f"the kernel takes at most {MAX_HEADS} heads and {MAX_KEYS} keys"
        return ""

    def _check_enabled(self, kernel: str) -> str:
        if kernel not in self.enabled:
            return "it is switched off"
        return "" if self.dtype == "bfloat16" else "the kernel would round to bfloat16"

    def _check_input(self, rows: int, hidden_size: int, has_clamps: bool) -> str:
        if has_clamps:
            return "the layer clamps its inputs and outputs"
        unit = PARTITION * (self.cores if rows <= DECODE_ROWS else 1)
        if hidden_size % unit:
            return f"a hidden size of {hidden_size} is no multiple of {unit}"
        if hidden_size > MAX_INPUTS:
            return f"a hidden size of {hidden_size} is above {MAX_INPUTS}"
        return ""

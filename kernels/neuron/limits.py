"""The shapes and dtypes that the NKI library's kernels accept."""

from dataclasses import dataclass

PARTITION = 128  # a NeuronCore's tile size; hidden sizes and attention rows are multiples of it
# Up to this many rows, a kernel may use its decode variant, which splits the hidden dimension
# between the cores.
DECODE_ROWS = 128
MLP_DECODE_ROWS = 96  # with more rows the MLP takes its prefill variant, which has a size limit
MAX_INPUTS = 24_576
MAX_OUTPUTS = 4096
MAX_HEADS = 512
MAX_KEYS = 131_072
MAX_DECODE_QUERIES = 8  # of one sequence; each reads the sequence's keys for itself
MAX_DECODE_HEAD = 512
MAX_TOP_K = 16  # for the kernel that reads only the chosen experts
EXPERT_BLOCK = 256  # the rows that the prefill kernel gives to an expert at a time
ADVICE = "raise the tensor-parallel size"


def padded_rows(rows: int) -> int:
    """Returns the rows that a vision bucket is padded to for the attention kernel."""
    return rows + -rows % PARTITION


def expert_blocks(rows: int, num_experts: int, top_k: int) -> int:
    """Returns the blocks that hold any routing. Each expert may leave its last one almost empty."""
    return (rows * top_k + num_experts * (EXPERT_BLOCK - 1)) // EXPERT_BLOCK


@dataclass(frozen=True)
class NkiLimits:
    """A `why_not` method returns why its kernel cannot take a shape, or "" if it can."""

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
        if rows > MLP_DECODE_ROWS and intermediate_size > MAX_OUTPUTS:
            return f"a rank's MLP size of {intermediate_size} is above {MAX_OUTPUTS}; {ADVICE}"
        return ""

    def why_not_attention(self, rows: int, keys: int, heads: int, head_dim: int) -> str:
        """Checks the attention kernel for one sequence with `rows` queries."""
        if reason := self._check_enabled("attention"):
            return reason
        if rows % PARTITION:
            return f"the bucket is no multiple of {PARTITION}"
        if head_dim > PARTITION:
            return f"a head of {head_dim} is wider than {PARTITION}"
        if heads > MAX_HEADS or keys > MAX_KEYS:
            return f"the kernel takes at most {MAX_HEADS} heads and {MAX_KEYS} keys"
        return ""

    def why_not_decode_attention(self, queries: int, group_size: int, head_dim: int) -> str:
        """Checks the paged kernel. `queries` are a sequence's rows; a group shares a KV head."""
        if reason := self._check_enabled("decode_attention"):
            return reason
        if queries > MAX_DECODE_QUERIES:
            return f"a sequence has more than {MAX_DECODE_QUERIES} rows"
        if head_dim % (2 if head_dim <= PARTITION else PARTITION) or head_dim > MAX_DECODE_HEAD:
            return f"the kernel takes no head of {head_dim}"
        if (group_size + 2) * head_dim > MAX_OUTPUTS or 2 * group_size > DECODE_ROWS:
            return f"{group_size} heads of {head_dim} are too many for one KV head; {ADVICE}"
        return ""

    def why_not_experts(self, hidden_size: int) -> str:
        return self._check_enabled("mlp") or self._check_input(1, hidden_size, has_clamps=False)

    def groups_rows_by_expert(
        self, rows: int, hidden_size: int, intermediate_size: int, num_experts: int, top_k: int
    ) -> bool:
        """Says whether the prefill kernel for experts fits, and does less work than all experts."""
        fits = self.cores == 2 and hidden_size % 512 == 0 and hidden_size <= 8192
        fits = fits and intermediate_size >= PARTITION and DECODE_ROWS < rows <= 32_768
        return fits and expert_blocks(rows, num_experts, top_k) * EXPERT_BLOCK < rows * num_experts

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

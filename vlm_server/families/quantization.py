"""Says which of a model's matrices its checkpoint stores quantized, for planning.

The loader does not depend on this: it goes by each module's tensors.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from vlm_server.families.checkpoint import Checkpoint
from vlm_server.families.stored import tensor_names
from vlm_server.kernels.checkpoint_formats.config import QuantizationConfig, Scheme
from vlm_server.kernels.specs import MatrixSpec, ModelSpec, Role, StoredFormat
from vlm_server.text_decoder.config import LM_HEAD, DecoderConfig

# transformers' usual names, within a decoder layer, for a module of each role. A matrix with
# another role or name is counted as unquantized.
LAYER_MODULES: dict[Role, tuple[str, ...]] = {
    "qkv": ("self_attn.q_proj",),
    "attention_gate": ("self_attn.q_proj",),
    "attention_output": ("self_attn.o_proj",),
    "recurrent_input": ("linear_attn.in_proj_qkv",),
    "recurrent_output": ("linear_attn.out_proj",),
    "mlp_up": ("mlp.up_proj", "mlp.shared_expert.up_proj"),
    "mlp_down": ("mlp.down_proj", "mlp.shared_expert.down_proj"),
    "per_layer_input": ("per_layer_input_gate",),
}
EXPERT_MODULES: dict[Role, tuple[str, ...]] = {
    "mlp_up": ("0.up_proj", "gate_up_proj"),
    "mlp_down": ("0.down_proj", "down_proj"),
}
VISION_MODULES: dict[Role, str] = {
    "qkv": "qkv|q_proj",
    "attention_output": r"attn\.(proj|o_proj|out_proj)",
    "mlp_up": r"mlp\.\w*(fc1|up_proj)",
    "mlp_down": r"mlp\.\w*(fc2|down_proj)",
}
# Matches a tensor that only a quantized module has. The group is that module's name.
QUANTIZED_TENSOR = re.compile(r"(.+?)(?:\.qweight|(?:\.weight)?_scale(?:_inv)?)")
LATER_EXPERT = re.compile(r"experts\.[1-9]")


@dataclass(frozen=True)
class StoredQuantization:
    config: QuantizationConfig
    # The quantized modules, without the experts after the first. It is None if neither the weights
    # nor their index is here, and then the config's lists decide.
    modules: frozenset[str] | None

    @classmethod
    def of(cls, config: QuantizationConfig, checkpoint: Checkpoint) -> Self:
        if not (names := tensor_names(checkpoint)):
            return cls(config, None)
        found = (QUANTIZED_TENSOR.fullmatch(x) for x in names if not LATER_EXPERT.search(x))
        return cls(config, frozenset(match[1] for match in found if match))

    def in_decoder(self, spec: ModelSpec, decoder: DecoderConfig) -> ModelSpec:
        """Marks the decoder's matrices that are stored quantized."""

        def names(layer: int | None, matrix: MatrixSpec) -> list[str]:
            if layer is None:
                is_head = matrix.role == "head" and not decoder.tie_word_embeddings
                is_table = matrix.role in ("head", "embedding") and self.modules is not None
                return [LM_HEAD] if is_head else [decoder.embeddings] * is_table
            prefix = f"{decoder.prefix}.layers.{layer}"
            if matrix.num_experts == 1:
                return [f"{prefix}.{end}" for end in LAYER_MODULES.get(matrix.role, ())]
            ends = EXPERT_MODULES[matrix.role]
            return [f"{prefix}{mlp}.experts.{end}" for mlp in (".mlp", ".moe", "") for end in ends]

        return self._marked(spec, names)

    def in_vision(self, spec: ModelSpec) -> ModelSpec:
        """Marks the vision blocks' matrices. Only the tensors' names can show that they are."""
        tower = sorted(name for name in self.modules or () if "vis" in name)

        def names(layer: int | None, matrix: MatrixSpec) -> list[str]:
            ending = VISION_MODULES.get(matrix.role)
            pattern = re.compile(rf"\.(blocks|layers)\.{layer}\..*({ending})")
            return list(filter(pattern.search, tower)) if ending else []

        return self._marked(spec, names)

    def _marked(
        self, spec: ModelSpec, names: Callable[[int | None, MatrixSpec], list[str]]
    ) -> ModelSpec:
        def mark(layer: int | None, matrix: MatrixSpec) -> MatrixSpec:
            if scheme := self._scheme(names(layer, matrix)):
                return matrix._replace(stored=StoredFormat(scheme.bits, scheme.group_size))
            return matrix

        layers = tuple(
            layer._replace(matrices=tuple(mark(index, matrix) for matrix in layer.matrices))
            for index, layer in enumerate(spec.layers)
        )
        return spec._replace(layers=layers, others=tuple(mark(None, m) for m in spec.others))

    def _scheme(self, names: list[str]) -> Scheme | None:
        """Returns the scheme of the module that has one of these names, if it is quantized."""
        config = self.config
        if self.modules is not None:
            stored = (name for name in names if name in self.modules)
            return next((config.scheme_of(name) or config.schemes[0] for name in stored), None)
        if any(re.match(config.ignored, name) for name in names):
            return None
        return next(filter(None, map(config.scheme_of, names)), None)

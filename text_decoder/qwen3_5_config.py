"""The configs of Qwen3.5's decoders, without torch."""

from dataclasses import dataclass

from vlm_server.kernels.specs import (
    LayerSpec,
    MatrixSpec,
    RecurrentStateCache,
    WeightFormat,
    is_quantized,
)
from vlm_server.text_decoder.config import DecoderConfig
from vlm_server.text_decoder.qwen3_moe_config import Qwen3MoeConfig


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(DecoderConfig):
    """A decoder in which some layers have Gated DeltaNet, and the others gated full attention."""

    linear_layers: tuple[int, ...]  # the indices of the Gated DeltaNet layers
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int

    @property
    def tp_sizes(self) -> list[int]:
        """The sizes that also give each rank whole key heads of Gated DeltaNet."""
        return [n for n in super().tp_sizes if self.linear_num_key_heads % n == 0]

    def layer_spec(self, index: int, tp_size: int, weight_format: WeightFormat) -> LayerSpec:
        if index in self.linear_layers:
            return self._linear_layer_spec(index, tp_size, weight_format)
        layer = super().layer_spec(index, tp_size, weight_format)
        qkv, output, *mlp = layer.matrices
        gate = MatrixSpec("attention_gate", output.inputs, self.hidden_size, weight_format)
        return layer._replace(matrices=(qkv, gate, output, *mlp))

    def _linear_layer_spec(
        self, index: int, tp_size: int, weight_format: WeightFormat
    ) -> LayerSpec:
        hidden, num_heads = self.hidden_size, self.linear_num_value_heads // tp_size
        key_dim, value_dim = self.linear_key_head_dim, self.linear_value_head_dim
        key_size, value_size = self.linear_num_key_heads // tp_size * key_dim, num_heads * value_dim
        qkv = MatrixSpec("recurrent_input", 2 * key_size + value_size, hidden, weight_format)
        if is_quantized(weight_format):  # b and a are never quantized
            z = MatrixSpec("recurrent_input", value_size, hidden, weight_format)
            zba = [z, MatrixSpec("recurrent_input", 2 * num_heads, hidden, "bf16")]
        else:
            zba = [MatrixSpec("recurrent_input", value_size + 2 * num_heads, hidden, weight_format)]
        output = MatrixSpec("recurrent_output", hidden, value_size, weight_format)
        taps = self.linear_conv_kernel_dim
        return LayerSpec(
            (qkv, *zba, output, *self.mlp_spec(index, tp_size, weight_format)),
            None,
            RecurrentStateCache(qkv.outputs, taps, num_heads, key_dim, value_dim),
        )


@dataclass(frozen=True, kw_only=True)
class Qwen35MoeConfig(Qwen35Config, Qwen3MoeConfig):
    """Every layer has routed experts, and a shared expert of `intermediate_size`."""

    def mlp_spec(
        self, index: int, tp_size: int, weight_format: WeightFormat
    ) -> tuple[MatrixSpec, ...]:
        routed = Qwen3MoeConfig.mlp_spec(self, index, tp_size, weight_format)
        shared = DecoderConfig.mlp_spec(self, index, tp_size, weight_format)
        return *routed, *shared, MatrixSpec("router", 1, self.hidden_size, "bf16")

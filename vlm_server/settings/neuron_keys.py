"""The keys of `additional_config`, as in NxD Inference and in vLLM's Neuron plugin."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from vlm_server.settings.keys import StrictModel

# Python scripts pass a torch dtype, such as torch.bfloat16, instead of its name.
_dtype_name = BeforeValidator(lambda dtype: str(dtype).removeprefix("torch."))
Dtype = Annotated[Literal["bfloat16", "float32"], _dtype_name]
DtypeOrAuto = Annotated[Literal["auto", "bfloat16", "float32"], _dtype_name]
Sizes = Annotated[list[PositiveInt], Field(min_length=1)]


class NxdiTower(StrictModel):
    batch_size: PositiveInt | None = None
    seq_len: PositiveInt | None = None
    max_context_length: PositiveInt | None = None
    enable_bucketing: bool = True
    world_size: PositiveInt | None = None
    tp_degree: PositiveInt | None = None
    torch_dtype: Dtype | None = None
    attention_dtype: Dtype | None = None
    rpl_reduce_dtype: Dtype | None = None
    cast_type: Literal["config", "as-declared"] | None = None
    logical_neuron_cores: PositiveInt | None = None
    logical_nc_config: PositiveInt | None = None
    cc_pipeline_tiling_factor: PositiveInt | None = None
    fused_qkv: bool | None = None
    qkv_kernel_enabled: bool | None = None
    mlp_kernel_enabled: bool | None = None
    attn_kernel_enabled: bool | None = None


class NxdiText(NxdiTower):
    ctx_batch_size: PositiveInt | None = None
    tkg_batch_size: PositiveInt | None = None
    context_encoding_buckets: Sizes | None = None
    token_generation_buckets: Sizes | None = None
    attn_block_tkg_nki_kernel_enabled: bool | None = None
    on_device_sampling_config: dict[str, Any] | None = None


class NxdiVision(NxdiTower):
    buckets: Sizes | None = None


class Nxdi(NxdiText):
    """`override_neuron_config`. A text-only model gives its keys here, outside the two groups."""

    text_neuron_config: NxdiText = NxdiText()
    vision_neuron_config: NxdiVision = NxdiVision()


class PluginText(StrictModel):
    num_batched_tokens_buckets: Sizes | None = None
    num_seqs_buckets: Sizes | None = None
    decode_context_length_buckets: Sizes | None = None
    kv_segment_size_buckets: Sizes | None = None
    block_table_align_tokens: PositiveInt | None = None
    on_device_sampling_config: dict[str, Any] | None = None


class PluginVision(StrictModel):
    """The plugin's vision keys. Three have an old (`vision`) and a new (`encoder`) spelling."""

    tp_size: PositiveInt | None = None
    dp_size: PositiveInt | None = None
    num_vision_tokens_buckets: Sizes | None = None
    num_encoder_input_buckets: Sizes | None = None
    max_vision_seq_len: PositiveInt | None = None
    max_encoder_seq_len: PositiveInt | None = None
    vision_attention_block_size: PositiveInt | None = None
    encoder_attention_block_size: PositiveInt | None = None


class AdditionalConfig(StrictModel):
    override_neuron_config: Nxdi = Nxdi()
    neuron_config: PluginText = PluginText()
    vision_neuron_config: PluginVision = PluginVision()
    encoder_neuron_config: PluginVision = PluginVision()
    neuron_profiler: dict[str, Any] | None = None

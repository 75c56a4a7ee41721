"""vLLM's flags that are not settings here: some only tune vLLM, and the others are refused.

The command line, --config and `LLM` all take them from this table. docs/migrating.md lists it.
"""

import logging
from typing import Any, Literal, NamedTuple

from vlm_server.types.errors import StartError

log = logging.getLogger(__name__)


class Flag(NamedTuple):
    takes: Literal["nothing", "value", "values"]
    refusal: str = ""  # why it is refused; empty if every value is accepted
    harmless: tuple[str, ...] = ()  # values that ask for what this server does anyway

    def accepts(self, value: object) -> bool:
        return not self.refusal or value is None or value is False or str(value) in self.harmless


def _each(names: str, flag: Flag) -> dict[str, Flag]:
    return dict.fromkeys(names.split(), flag)


ONE_MACHINE = "a model's ranks run on one machine; for replicas on several, use --ray-address"
FLAGS: dict[str, Flag] = {
    **_each(
        """
        trust_remote_code enable_auto_tool_choice enable_prompt_tokens_details
        enable_expert_parallel enable_eplb enable_dbo enable_ep_weight_filter
        disable_custom_all_reduce disable_cascade_attn disable_hybrid_kv_cache_manager
        enable_flashinfer_autotune kv_sharing_fast_prefill numa_bind use_tqdm_on_load
        skip_mm_profiling disable_chunked_mm_input disable_mm_preprocessor_cache
        disable_log_stats disable_log_requests enable_log_requests disable_uvicorn_access_log
        disable_fastapi_docs enable_request_id_headers
        fully_sharded_loras enable_tower_connector_lora
        """,
        Flag("nothing"),
    ),
    **_each(
        """
        tool_call_parser reasoning_parser chat_template_content_format
        attention_backend attention_config mm_encoder_attn_backend moe_backend linear_backend
        all2all_backend gdn_prefill_backend mamba_backend kernel_config eplb_config
        compilation_config max_cudagraph_capture_size max_seq_len_to_capture performance_mode
        guided_decoding_backend data_parallel_backend api_server_count
        mm_processor_cache_gb mm_processor_cache_type mm_shm_cache_max_object_size_mb
        mamba_cache_mode mamba_cache_dtype mamba_ssm_cache_dtype mamba_block_size
        prefix_caching_hash_algo swap_space long_prefill_token_threshold stream_interval
        safetensors_load_strategy model_loader_extra_config max_parallel_loading_workers
        code_revision max_log_len max_loras max_cpu_loras max_lora_rank lora_dtype
        """,
        Flag("value"),
    ),
    "cudagraph_capture_sizes": Flag("values"),
    "load_format": Flag(
        "value",
        "weights are read only from safetensors files",
        ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    ),
    "config_format": Flag("value", "only transformers' configs are read", ("auto", "hf")),
    "tokenizer_mode": Flag("value", "only transformers' tokenizers are read", ("auto", "hf")),
    "model_impl": Flag("value", "only this server's own models run", ("auto", "vllm")),
    "distributed_executor_backend": Flag("value", ONE_MACHINE, ("mp", "uni")),
    "nnodes": Flag("value", ONE_MACHINE, ("1",)),
    "node_rank": Flag("value", ONE_MACHINE, ("0",)),
    **_each("master_addr master_port data_parallel_address", Flag("value", ONE_MACHINE)),
    "headless": Flag("nothing", ONE_MACHINE),
    **_each(
        "pipeline_parallel_size decode_context_parallel_size prefill_context_parallel_size",
        Flag("value", "a model is split only by --tensor-parallel-size", ("1",)),
    ),
    "task": Flag("value", "give --convert embed or --convert classify", ("auto", "generate")),
    "cpu_offload_gb": Flag("value", "all weights stay on the device", ("0", "0.0")),
    "kv_transfer_config": Flag("value", "the KV cache stays in this server"),
    "num_gpu_blocks_override": Flag("value", "give --kv-cache-memory-bytes instead"),
    "scheduling_policy": Flag("value", "requests have no priorities", ("fcfs",)),
    "logprobs_mode": Flag("value", "logprobs are those of the raw logits", ("raw_logprobs",)),
    "max_logprobs": Flag("value", "a request may ask for up to 20", ("20",)),
    "logits_processors": Flag("values", "no plug-in code runs"),
    **_each(
        "tool_parser_plugin reasoning_parser_plugin middleware",
        Flag("value", "no plug-in code runs"),
    ),
    **_each("enable_prompt_embeds enable_mm_embeds", Flag("nothing", "prompts hold no embeddings")),
    "default_mm_loras": Flag("value", "a request chooses its adapter by the model's name"),
    "enable_sleep_mode": Flag("nothing", "a model stays loaded until the server stops"),
    **_each("rope_scaling rope_theta", Flag("value", "give it in --hf-overrides, as in vLLM")),
}


def remove(given: dict[str, Any]) -> dict[str, Any]:
    """Returns `given` without the flags in this table, and names those in the log.

    Raises StartError for those that ask for something that this server does not do.
    """
    found = {name: FLAGS[name] for name in given if name in FLAGS}
    refused: dict[str, list[str]] = {}  # the problems that share each reason
    for name, flag in found.items():
        if not flag.accepts(given[name]):
            allowed = " or ".join(flag.harmless)
            problem = f"{name} must be {allowed}" if allowed else f"{name} is not supported"
            refused.setdefault(flag.refusal, []).append(problem)
    if refused:
        raise StartError("\n".join(f"{', '.join(each)}: {why}" for why, each in refused.items()))
    if found:
        log.warning("These only tune vLLM, and have no effect here: %s", ", ".join(found))
    return {name: value for name, value in given.items() if name not in found}

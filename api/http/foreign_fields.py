"""Other APIs' request fields that change the output. Each is mapped to one of ours, or refused."""

from typing import Any, NamedTuple

from vlm_server.settings.media import OPTION_NAMES


class Refusal(NamedTuple):
    harmless: tuple[Any, ...] = ()  # accepted values, which ask for what the server does anyway
    advice: str = ""


Unsupported = dict[str, Refusal]

# Other servers' names for our own fields.
SYNONYMS = {
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_tokens_to_sample": "max_tokens",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "random_seed": "seed",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
}
# Fields that are ignored on purpose. Unlike unknown fields, they are not logged.
IGNORED = frozenset(
    {"user", "store", "metadata", "service_tier", "safety_identifier", "prediction", "include"}
    | {"prompt_cache_key", "prompt_cache_retention"}
)


def _each(names: str, *harmless: Any, advice: str = "") -> Unsupported:
    """Gives the same refusal to each of the space-separated `names`."""
    return dict.fromkeys(names.split(), Refusal(harmless, advice))


EVERYWHERE = {
    **_each("extra_body", {}, advice="it is an argument of OpenAI's SDK; send the keys inside it"),
    **_each(
        "image images image_url image_urls image_data video videos video_url video_data "
        "audio_data files multi_modal_data",
        *([], {}, ""),
        advice="send media as parts of a chat message's content",
    ),
    **_each(
        "system system_prompt system_instruction instructions",
        "",
        [],
        advice="use a chat's system message",
    ),
    **_each("documents context", [], "", advice="put them in a message"),
    **_each("chat_template template prompt_embeds lora lora_path"),
}
PROMPTS = {
    **dict.fromkeys(sorted(OPTION_NAMES), Refusal(advice="put it in mm_processor_kwargs")),
    **_each("vl_high_resolution_images", False, advice="use mm_processor_kwargs"),
    **_each("raw", False, advice="use /v1/completions"),
}
SAMPLING = {
    **_each(
        "guided_json guided_regex guided_choice guided_grammar structural_tag "
        "grammar json_schema regex ebnf format",
        "",
        advice="use structured_outputs",
    ),
    **_each(
        "options parameters sampling_params generation_config",
        {},
        advice="send the keys inside it",
    ),
    **_each("do_sample", True, advice="use a temperature of 0"),
    **_each("max_length", advice="use max_tokens"),
    **_each("truncate", advice="use truncate_prompt_tokens"),
    **_each("suffix stop_regex", "", []),
    **_each("use_beam_search", False),
    **_each("best_of num_beams length_penalty typical_p typ_p tfs tfs_z", 1),
    **_each("mirostat mirostat_mode top_a dry_multiplier xtc_probability dynatemp_range", 0),
    **_each("no_repeat_ngram_size epsilon_cutoff eta_cutoff", 0),
    **_each("top_n_sigma", -1, 0),
    **_each("logits_processors vllm_xargs nvext", [], {}),
    **_each("repetition_detection custom_logit_processor"),
}
CHAT = {
    **_each("functions", [], advice="use tools"),
    **_each("function_call", "auto", "none", advice="use tool_choice"),
    **_each("thinking reasoning", {}, advice="use reasoning_effort or thinking_token_budget"),
    **_each("thinking_budget", advice="use thinking_token_budget"),
    **_each("prompt input", "", advice="use messages"),
    **_each("text", {}, "", advice="use messages, or response_format"),
    **_each("modalities", ["text"]),
    **_each("verbosity", "medium"),
    **_each("echo add_special_tokens enable_search", False),
    **_each("audio web_search_options"),
}
COMPLETIONS = {
    **_each("messages tools", [], advice="use /v1/chat/completions"),
}
POOLING = {
    **_each("max_tokens_per_doc max_tokens_per_query", 0, advice="use truncate_prompt_tokens"),
    **_each("input_type task prompt_name", advice="use instruction"),
    **_each("output_dimension", advice="use dimensions"),
    **_each("rank_fields tools", []),
    **_each("stream late_chunking", False),
}
MESSAGES = {
    **_each("container mcp_servers compaction fallbacks resumption thread", [], {}),
    **_each("n num_return_sequences", 1),
    **_each("logprobs return_token_ids", False, advice="use /v1/chat/completions"),
    **_each("prompt_logprobs", advice="use /v1/chat/completions"),
}
RESPONSES = {
    **_each("previous_response_id conversation", advice="it stores nothing; send the whole chat"),
    **_each("messages", [], advice="use input"),
    **_each("background return_token_ids return_tokens_as_token_ids", False),
    **_each("prompt prompt_logprobs"),
    **_each("truncation", "disabled"),
    **_each("n num_return_sequences", 1),
    **_each("top_logprobs", 0),
}

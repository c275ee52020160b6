"""The architectures in the table of docs/plugins.md: each one's kind, and what its tiny config needs."""

MIXED = ["sliding_attention", "full_attention"] * 2
M_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
DEBERTA = {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"]}

KINDS = {
    "Rotary": {
        "llama": {},
        "qwen2": {},
        "qwen3": {},
        "phi": {"partial_rotary_factor": 0.5},
        "phi3": {},
        "gpt_neox": {},
        "gptj": {},
        "falcon": {},
        "olmo2": {},
        "smollm3": {},
        "granite": {"logits_scaling": 8.0, "embedding_multiplier": 12.0, "residual_multiplier": 0.22},
    },
    "Sliding window": {"mistral": {}, "cohere2": {}, "gemma3_text": {"layer_types": MIXED}},
    "Soft-capping": {"gemma2": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8}},
    "Mixture of experts": {
        "mixtral": {},
        "qwen3_moe": {},
        "gpt_oss": {},
        "deepseek_v3": {"first_k_dense_replace": 1},
    },
    "State space and hybrids": {
        "mamba": {},
        "mamba2": {"num_heads": 8},
        "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
        "falcon_h1": {"lm_head_multiplier": 0.5, "embedding_multiplier": 3.0},
        "lfm2": {"full_attn_idxs": [1, 3]},
        "qwen3_next": {"layer_types": ["linear_attention", "full_attention"] * 2},
    },
    "Learned positions, `Conv1D`": {
        "gpt2": {},
        "gpt_bigcode": {},
        "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
        "opt": {"word_embed_proj_dim": 16},
    },
    "ALiBi": {"bloom": {}, "mpt": {}},
    "Encoder": {
        "bert": {},
        "roberta": {},
        "xlm-roberta": {},
        "distilbert": {},
        "electra": {"embedding_size": 16},
        "albert": {"embedding_size": 16, "num_hidden_groups": 2},
        "mpnet": {},
        "deberta-v2": {**DEBERTA, "position_biased_input": False},
        "modernbert": {"cls_token_id": 0, "sep_token_id": 2},
        "nomic_bert": {},
        "longformer": {},
        "convbert": {},
        "big_bird": {},
    },
    "Multimodal, text only": {
        "gemma3": {"text_config": {"layer_types": MIXED}, "mm_tokens_per_image": 4},
        "mistral3": {},
        "llama4": {},
        "qwen3_vl": {"text_config": M_ROPE},
    },
    "Encoder and decoder": {"t5": {}, "bart": {}},
}
FIELDS = {model_type: fields for kind in KINDS.values() for model_type, fields in kind.items()}

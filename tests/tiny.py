"""The built-in families' tiny configs, with the quirks of their published files, for `zoo.plugins.tiny` to fill."""

import json

import torch
import transformers
from safetensors.torch import save_file

from zoo.plugins.checkpoint import config_classes
from zoo.plugins.tiny import randomise, write_tokenizer

VOCABULARY = 512
SPECIAL = ["<s>", "</s>", "<bos>", "<pad>", "<|im_start|>", "<|im_end|>", "[SEP]", "<image>", "<a>", "<b>"]
TEXT = (
    "the state question answer option options yes no true false select exactly one rate level statement "
    "holds for this does not hold is it a red green blue ball box small large which colour how big"
)
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": VOCABULARY}

LLAMA = {
    **SMALL,
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": True,
}
CONFIGS = {
    "llama": LLAMA,
    "minicpm": {**LLAMA, "head_dim": 16, "pad_token_id": 1, "rope_theta": 5e6, "tie_word_embeddings": False},
    "bert": {**SMALL, "model_type": "bert", "architectures": ["BertModel"], "num_hidden_layers": 3},
    "mpnet": {**SMALL, "model_type": "mpnet", "architectures": ["MPNetForMaskedLM"], "num_hidden_layers": 3},
    "modernbert": {
        **SMALL,
        "model_type": "modernbert",
        "architectures": ["ModernBertForMaskedLM"],
        **{"num_hidden_layers": 4, "local_attention": 16, "max_position_embeddings": 512, "pad_token_id": 3},
        **{"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 6, "sep_token_id": 6},
    },
    "t5": {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        **{"d_model": 32, "d_ff": 64, "d_kv": 8, "num_heads": 4, "num_layers": 3, "num_decoder_layers": 1},
        **{"feed_forward_proj": "gated-gelu", "vocab_size": VOCABULARY, "decoder_start_token_id": 0},
    },
    "qwen": {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        **{"image_token_id": 7, "video_token_id": 6, "vision_start_token_id": 8, "vision_end_token_id": 9},
        "tie_word_embeddings": True,
        "text_config": {
            **SMALL,
            "model_type": "qwen3_5_text",
            "num_hidden_layers": 8,
            "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2,
            **{"head_dim": 32, "num_key_value_heads": 2, "eos_token_id": 1, "tie_word_embeddings": True},
            **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_conv_kernel_dim": 4},
            **{"linear_num_key_heads": 4, "linear_num_value_heads": 4, "max_position_embeddings": 4096},
            "rope_parameters": {
                **{"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
                **{"mrope_interleaved": True, "mrope_section": [2, 1, 1]},
            },
        },
        "vision_config": {
            **{"model_type": "qwen3_5", "depth": 2, "hidden_size": 32, "intermediate_size": 32},
            **{"num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 64, "patch_size": 16},
            **{"spatial_merge_size": 2, "temporal_patch_size": 2},
        },
    },
    "gemma": {
        "model_type": "gemma4",
        "architectures": ["Gemma4ForConditionalGeneration"],
        **{"image_token_id": 7, "boi_token_id": 8, "eoi_token_id": 9, "tie_word_embeddings": True},
        "audio_config": None,
        "text_config": {
            **SMALL,
            "model_type": "gemma4_text",
            "num_hidden_layers": 35,
            "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
            **{"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "num_key_value_heads": 1},
            **{"head_dim": 8, "global_head_dim": 16, "sliding_window": 16, "max_position_embeddings": 4096},
            **{"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": VOCABULARY},
            **{"bos_token_id": 2, "pad_token_id": 3, "final_logit_softcapping": 30.0},
        },
        "vision_config": {
            **{"model_type": "gemma4_vision", "hidden_size": 32, "intermediate_size": 32, "head_dim": 16},
            **{"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2},
            **{"position_embedding_size": 256, "use_clipped_linears": True},
        },
    },
}
TEMPLATES = {"minicpm": "<s> $A", "bert": "<s> $A [SEP]", "t5": "$A </s>"}
TEMPLATES |= dict.fromkeys(("mpnet", "modernbert"), TEMPLATES["bert"])
SHARD = "model.safetensors-00001-of-00001.safetensors"


def write_checkpoint(folder, family, config=None, seed=0):
    config = config or CONFIGS[family]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(seed)
    read = config_classes()[config["model_type"]].from_pretrained(folder)
    model = getattr(transformers, config["architectures"][0])(read)
    tensors = randomise(model)
    if family == "gemma":
        for layer in range(15, 35):
            for unused in ("k_proj", "v_proj", "k_norm"):
                prefix = "model.language_model.layers"
                tensors[f"{prefix}.{layer}.self_attn.{unused}.weight"] = torch.randn(8, 32)
    if family == "tower":
        (folder / "preprocessor_config.json").write_text(
            json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
        )
    if family == "qwen":
        tensors["mtp.fc.weight"] = torch.randn(32, 64)
        index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, SHARD)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file(tensors, folder / (SHARD if family == "qwen" else "model.safetensors"), {"format": "pt"})
    texts = [TEXT, ".\n .\n >\n"]
    write_tokenizer(folder, SPECIAL, TEMPLATES.get(family), texts, eos_token="</s>", chat_template=CHAT)
    return folder


def write_siglip(folder):
    """A tower with a text side, whose phrases have 8 tokens."""
    side = {"hidden_size": 24, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    text = {"vocab_size": VOCABULARY, "max_position_embeddings": 8, "bos_token_id": 0, "eos_token_id": 1}
    config = {"model_type": "siglip", "architectures": ["SiglipModel"], "text_config": side | text}
    write_checkpoint(folder, "tower", config | {"vision_config": side | {"image_size": 32, "patch_size": 8}})
    write_tokenizer(folder, SPECIAL, "$A </s>", [TEXT], pad_token="<pad>")
    return folder


def full_model(folder):
    """The publisher's whole model, loaded by transformers alone: the oracle."""
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, report = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval()


def text_stack(model):
    """The part of a whole model that holds the text layers."""
    inner = model.base_model
    if model.config.is_encoder_decoder:
        return inner.encoder
    return getattr(inner, "language_model", inner)

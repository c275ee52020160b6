"""Tiny random checkpoints of any transformers architecture, for tests that download nothing."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.models.auto import modeling_auto

from zoo.plugins.checkpoint import config_classes, quiet_transformers
from zoo.plugins.errors import unknown

SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
SIZES = {
    4: "num_hidden_layers num_layers n_layer n_layers encoder_layers "
    "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts mamba_dt_rank time_step_rank "
    "linear_num_key_heads linear_num_value_heads",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok decoder_layers num_decoder_layers depth",
    1: "n_group n_groups topk_group mamba_n_groups",
    8: "head_dim d_kv rotary_dim patch_size state_size ssm_state_size mamba_d_state mamba_n_heads mamba_d_head "
    "mamba_num_heads mamba_head_dim linear_key_head_dim linear_value_head_dim "
    "qk_rope_head_dim qk_nope_head_dim v_head_dim",
    16: "sliding_window window_size local_attention attention_window attention_window_size attention_chunk_size "
    "chunk_size mamba_chunk_size kv_lora_rank q_lora_rank",
    32: "hidden_size d_model n_embd dim embed_dim embedding_size word_embed_proj_dim pooler_hidden_size "
    "out_hidden_size attention_hidden_size lru_width image_size",
    64: "intermediate_size intermediate_size_mlp hidden_dim d_ff ffn_dim ffn_hidden_size encoder_ffn_dim "
    "decoder_ffn_dim moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size "
    "moe_shared_expert_intermediate_size mamba_d_ssm",
    256: "max_position_embeddings n_positions max_seq_len original_max_position_embeddings",
    320: "vocab_size",
}
"""The value that each config key gets, in an architecture that sets it."""
SMALL = {key: size for size, keys in SIZES.items() for key in keys.split()}
SMALL |= {f"{token}_id": index for index, token in enumerate(SPECIAL)}


def tiny_checkpoint(folder: Path | str, model_type: str, **fields: Any) -> Path:
    """Write a model of four layers and width 32, with a tokenizer. `fields` override those of its config."""
    if model_type not in config_classes():
        raise unknown("model type", model_type, config_classes().keys())
    folder = Path(folder)
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config_class = config_classes()[model_type]
        config = config_class(**_shrunk(config_class(), fields))
        model = _published_class(config)(config)
        randomise(model)
        model.save_pretrained(folder)
    if hasattr(getattr(config, "vision_config", config), "patch_size") and not model.can_generate():
        colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        (folder / "preprocessor_config.json").write_text(json.dumps(colours))
    write_tokenizer(folder, list(SPECIAL.values()), "<s> $A </s>", **SPECIAL)
    return folder


def _shrunk(config: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a small config: only sizes, so that it derives the rest, such as its pattern of layers."""
    stated = vars(config)
    small: dict[str, Any] = {key: size for key, size in SMALL.items() if isinstance(stated.get(key), int)}
    small |= {key: SMALL[key] for key in ("head_dim", "vocab_size") if key in stated}
    if "kv_lora_rank" in small:  # latent attention has keys for every head
        small["num_key_value_heads"] = SMALL["num_attention_heads"]
    parts = {
        key: {"model_type": part.model_type, **_shrunk(part, fields.get(key, {}))}
        for key, part in stated.items()
        if isinstance(part, transformers.PreTrainedConfig) and part.model_type
    }
    return small | fields | parts


def _published_class(config: Any) -> Any:
    """Return the model class with the head that such checkpoints have, since that decides their tensors' names."""
    tasks = ("MASKED_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM")
    mappings = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING") for task in tasks)
    return next((m for m in mappings if type(config) in m), modeling_auto.MODEL_MAPPING)[type(config)]


def randomise(model: Any) -> dict[str, torch.Tensor]:
    """Draw the model's tensors anew, and return those that a checkpoint stores.

    None keeps a constant first value, and each token matters to the rest, so that a mistake shows.
    """
    tensors = {
        name: value for name, value in model.state_dict().items() if name not in model.all_tied_weights_keys
    }
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            tensor.uniform_(-4, -1)
        elif tensor.is_floating_point() and tensor.isfinite().all():
            noise = torch.randn_like(tensor)
            tensor.copy_(noise / tensor[0].numel() ** 0.5 if tensor.ndim >= 2 else tensor + 0.1 * noise)
    return tensors


def write_tokenizer(
    folder: Path, special: Sequence[str], template: str | None, texts: Iterable[str] = (), **settings: Any
) -> None:
    """Write a byte-level tokenizer whose first ids are `special`, and which has a token for each word of `texts`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=list(special), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    if template:
        ids = [(token, index) for index, token in enumerate(special)]
        tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=ids)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

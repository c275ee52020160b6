"""Towers from three libraries' checkpoint layouts, behind one call: pixels in, patches out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, Any

from zoo.plugins import Base, Cut, InputError, load_model, read_config
from zoo.plugins.errors import require_extra
from zoo.plugins.vision import TextSide, image_settings

if TYPE_CHECKING:
    import torch

TOKENIZER = "tokenizer.json"
RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


class Encoder(ABC):
    """An encoder loads and runs one library's tower. The option `layers` cuts it; the final norm still applies."""

    def __init__(self, base: Base) -> None:
        self.base, self.layers = base, base.options.get("layers")

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return `size`, `patch` and `width`, and the `mean`, `std` and `resample` that it was trained with."""

    @abstractmethod
    def load(self, dtype: torch.dtype) -> Any: ...

    @abstractmethod
    def run(self, model: Any, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return normed tokens, [images, tokens, width] with class tokens first, and summaries, [images, width]."""

    def pool(self, model: Any, patches: torch.Tensor) -> torch.Tensor:
        """Pool groups of patches, [groups, patches, width], to [groups, width], by the tower's head if it has one."""
        return patches.mean(dim=1)

    @property
    def has_text(self) -> bool:
        """Whether it has a text side, into whose space `pool` brings any group of patches, as SigLIP's does."""
        return False

    @property
    def text_length(self) -> int:
        raise NotImplementedError

    def load_text(self, dtype: torch.dtype) -> torch.nn.Module:
        raise NotImplementedError

    def _colours(self, file: str, mean: Any, std: Any) -> dict[str, list[float]]:
        """Return `mean` and `std`, from the entry or else the tower's file. A guess would spoil every feature."""
        mean, std = self.base.options.get("mean", mean), self.base.options.get("std", std)
        if mean is None or std is None:
            raise InputError(
                f"{self.base.source} has no {file} that says how its pixels are normalised; add the file, or "
                "give the tower's entry the values that it was trained with, as in "
                "options = { mean = [0.5, 0.5, 0.5], std = [0.5, 0.5, 0.5] }"
            )
        return {"mean": list(mean), "std": list(std)}

    def _check_layers(self, depth: int) -> None:
        if self.layers and self.layers > depth:
            raise InputError(f"{self.base.source} has {depth} layers, so {self.layers} cannot be kept")


class TransformersEncoder(Encoder):
    @cached_property
    def config(self) -> Any:
        config = read_config(self.base)
        config = getattr(config, "vision_config", config)
        if not all(isinstance(getattr(config, key, None), int) for key in ("patch_size", "hidden_size")):
            raise InputError(f"{self.base.source} is not a vision transformer with one patch size")
        self._check_layers(config.num_hidden_layers)
        return config

    def describe(self) -> dict[str, Any]:
        stated = image_settings(self.base)
        if stated.get("do_normalize") is False:
            stated |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
        size = (stated.get("do_center_crop") and stated.get("crop_size")) or stated.get("size")
        if isinstance(size, dict):
            size = size.get("height") or size.get("shortest_edge")
        return {
            "size": size or self.config.image_size,
            "patch": self.config.patch_size,
            "width": self.config.hidden_size,
            **self._colours("preprocessor_config.json", stated.get("image_mean"), stated.get("image_std")),
            "resample": RESAMPLING.get(stated.get("resample", 2), "bilinear"),
        }

    def load(self, dtype: torch.dtype) -> Any:
        import copy

        from transformers import MODEL_MAPPING

        config = copy.deepcopy(self.config)
        cut, config.num_hidden_layers = (
            Cut(config, config.num_hidden_layers),
            self.layers or config.num_hidden_layers,
        )
        model_class = MODEL_MAPPING[type(config)]
        return load_model(model_class, self.base, cut, dtype)

    def run(self, model: Any, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        output = model(pixel_values=pixels)
        tokens = output.last_hidden_state
        return tokens, tokens[:, 0] if output.pooler_output is None else output.pooler_output

    def pool(self, model: Any, patches: torch.Tensor) -> torch.Tensor:
        if not getattr(model, "use_head", False):
            return super().pool(model, patches)
        # torch's attention puts the patches first. Laid out otherwise, it copies its weights for each of them.
        return model.head(patches.transpose(0, 1).contiguous().transpose(0, 1))

    @property
    def has_text(self) -> bool:
        return self.base.config.get("model_type") == "siglip" and bool(self.base.file(TOKENIZER))

    @property
    def text_length(self) -> int:
        return read_config(self.base).text_config.max_position_embeddings

    def load_text(self, dtype: torch.dtype) -> torch.nn.Module:
        from transformers import SiglipTextModel

        from zoo.vision._modules import Pooled

        config = read_config(self.base).text_config
        return Pooled(load_model(SiglipTextModel, self.base, Cut(config, config.num_hidden_layers), dtype))


class TimmEncoder(Encoder):
    """A folder or Hub repository as timm writes it: `config.json` and `model.safetensors`."""

    settings_file = "config.json"

    def _facts(self) -> tuple[str, dict[str, Any], dict[str, Any]]:
        """The architecture's name, its arguments, and how images are prepared."""
        config = self.base.config
        if "architecture" not in config:
            raise InputError(f"{self.base.source} is not in timm's layout: its config names no architecture")
        return config["architecture"], config.get("model_args", {}), config.get("pretrained_cfg", {})

    def _build(self) -> Any:
        name, arguments, _ = self._facts()
        # timm builds some SigLIP towers with exact GELU, though all were trained with the tanh form.
        activation = {"act_layer": "gelu_tanh"} if "siglip" in name else {}
        model = require_extra("timm", "this tower", "towers").create_model(
            name, **{**activation, **arguments, "num_classes": 0}
        )
        if _is_transformer(model):
            self._check_layers(len(model.blocks))
        elif self.layers:
            raise InputError(f"{name} is not a plain vision transformer, so `layers` cannot cut it")
        return model.eval()

    def describe(self) -> dict[str, Any]:
        import torch

        with torch.device("meta"):
            model = self._build()
        name, _, stated = self._facts()
        colours = self._colours(self.settings_file, stated.get("mean"), stated.get("std"))
        stated = {**model.pretrained_cfg, **stated}
        if _is_transformer(model):
            size, patch = model.patch_embed.img_size[0], model.patch_embed.patch_size[0]
        else:  # a cell of its last feature map stands for a patch
            size = self.base.options.get("size", stated["input_size"][-1])
            patch = model.feature_info[-1]["reduction"]
            if size % patch:
                raise InputError(f"{name} shrinks images {patch} times; set `size` to a multiple of that")
        return {
            "size": size,
            "patch": patch,
            "width": model.num_features,
            **colours,
            "resample": "bilinear" if "siglip" in name else stated["interpolation"],
        }

    def _tensors(self) -> dict[str, torch.Tensor]:
        from safetensors.torch import load_file

        return load_file(self.base.weights[0])

    def load(self, dtype: torch.dtype) -> Any:
        model = _fill(self._build(), self._tensors(), self.base)
        if self.layers:
            model.blocks = model.blocks[: self.layers]
        return model.to(dtype)

    def run(self, model: Any, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = model.forward_features(pixels)
        if tokens.ndim == 3:
            return tokens, model.forward_head(tokens, pre_logits=True)
        is_channels_last = getattr(model, "output_fmt", "NCHW") == "NHWC"
        tokens = (tokens if is_channels_last else tokens.permute(0, 2, 3, 1)).flatten(1, 2)
        return tokens, tokens.mean(dim=1)

    def pool(self, model: Any, patches: torch.Tensor) -> torch.Tensor:
        if getattr(model, "global_pool", None) == "map":
            return model.fc_norm(model.attn_pool(patches))
        return super().pool(model, patches)


class OpenClipEncoder(TimmEncoder):
    """open_clip's layout. The image side is built from timm or from open_clip's own transformer."""

    settings_file = "open_clip_config.json"

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.base.read_json(self.settings_file)

    def _facts(self) -> tuple[str, dict[str, Any], dict[str, Any]]:
        vision = self.config["model_cfg"]["vision_cfg"]
        pool = {"global_pool": vision["timm_pool"]} if vision.get("timm_pool") else {}
        return vision.get("timm_model_name", ""), pool, self.config.get("preprocess_cfg", {})

    def _tensors(self) -> dict[str, torch.Tensor]:
        return self._under("visual.trunk." if self._facts()[0] else "visual.")

    def _under(self, prefix: str) -> dict[str, torch.Tensor]:
        from safetensors import safe_open

        path = self.base.file("open_clip_model.safetensors")
        if path is None:
            raise InputError(f"{self.base.source} has no open_clip_model.safetensors")
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            return {name.removeprefix(prefix): file.get_tensor(name) for name in names}

    def describe(self) -> dict[str, Any]:
        name, _, stated = self._facts()
        if name:
            return super().describe()
        open_clip = require_extra("open_clip", "this tower", "towers")
        vision = open_clip.CLIPVisionCfg(**self.config["model_cfg"]["vision_cfg"])
        if not isinstance(vision.layers, int):
            raise InputError(f"{self.base.source} is not a vision transformer")
        self._check_layers(vision.layers)
        return {
            "size": vision.image_size,
            "patch": vision.patch_size,
            "width": vision.width,
            "mean": list(stated.get("mean", open_clip.OPENAI_DATASET_MEAN)),
            "std": list(stated.get("std", open_clip.OPENAI_DATASET_STD)),
            "resample": stated.get("interpolation", "bicubic"),
        }

    def load(self, dtype: torch.dtype) -> Any:
        if self._facts()[0]:
            return super().load(dtype)
        stated = self.config["model_cfg"]
        no_text = {"layers": 1, "width": 8, "heads": 1, "vocab_size": 2, "context_length": 2}
        clip = require_extra("open_clip", "this tower", "towers").CLIP(
            stated["embed_dim"], stated["vision_cfg"], no_text, stated.get("quick_gelu", False)
        )
        model = _fill(clip.visual, self._tensors(), self.base)
        model.transformer.resblocks = model.transformer.resblocks[: self.layers]
        model.output_tokens, model.proj = True, None
        return model.to(dtype)

    def run(self, model: Any, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return super().run(model, pixels) if self._facts()[0] else model(pixels)[::-1]

    @property
    def has_text(self) -> bool:
        stated = self.config["model_cfg"]
        vision, text = stated["vision_cfg"], stated.get("text_cfg", {})
        is_siglip = (vision.get("timm_pool"), vision.get("timm_proj")) == ("map", "none")
        is_own = stated.get("custom_text") and not text.get("hf_model_name")
        return bool(is_siglip and is_own and self.base.file(TOKENIZER))

    @property
    def text_length(self) -> int:
        return self.config["model_cfg"]["text_cfg"]["context_length"]

    def load_text(self, dtype: torch.dtype) -> torch.nn.Module:
        stated = self.config["model_cfg"]
        no_vision = {"layers": 1, "width": 8, "head_width": 8, "image_size": 16, "patch_size": 16}
        clip = require_extra("open_clip", "this tower", "towers").CustomTextCLIP(
            stated["embed_dim"], no_vision, stated["text_cfg"], stated.get("quick_gelu", False)
        )
        return _fill(clip.text, self._under("text."), self.base).to(dtype)


class EncoderText(TextSide):
    """An encoder's text side. SigLIP reads lower-case text that is padded to its full length, with no mask."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    @cached_property
    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer, length = (
            Tokenizer.from_file(str(self.encoder.base.file(TOKENIZER))),
            self.encoder.text_length,
        )
        pad = self.encoder.base.read_json("tokenizer_config.json")["pad_token"]
        pad = pad["content"] if isinstance(pad, dict) else pad
        tokenizer.enable_padding(pad_id=tokenizer.token_to_id(pad), pad_token=pad, length=length)
        tokenizer.enable_truncation(length)
        return tokenizer

    def module(self, dtype: torch.dtype) -> torch.nn.Module:
        return self.encoder.load_text(dtype)


def _is_transformer(model: Any) -> bool:
    return hasattr(model, "blocks") and hasattr(model, "patch_embed")


def _fill(model: Any, tensors: dict[str, torch.Tensor], base: Base) -> Any:
    expected = model.state_dict()
    if unfilled := [
        key for key, value in expected.items() if key not in tensors or tensors[key].shape != value.shape
    ]:
        raise InputError(f"{base.source}: {len(unfilled)} weights would stay random (first: {unfilled[0]})")
    model.load_state_dict({key: tensors[key] for key in expected})
    return model.eval().requires_grad_(False)


ENCODERS: dict[str, type[Encoder]] = {
    "transformers": TransformersEncoder,
    "timm": TimmEncoder,
    "open_clip": OpenClipEncoder,
}

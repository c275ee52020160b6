"""Writing a graft's tower, projector and text side as graphs. `zoo.inference.exported_images` runs them."""

from dataclasses import asdict
from pathlib import Path

import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch
from PIL import Image
from torch import nn

from zoo.export.tracing import OPSET
from zoo.files import write_json
from zoo.model.images import ImageEncoder
from zoo.model.seeing import GRAFT, TEXT_TOKENIZER
from zoo.plugins.errors import ExportError
from zoo.plugins.vision import phrase_ids, pixels

FREE_AXES = {"ids": [0], "phrases": [0], "words": [0], "earlier": [0, 1], "pooling": [1, 2]}
"""The axes of each input that count phrases, and so may have any size."""


class _Method(nn.Module):
    """A module whose `forward` is another's method."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__()
        self.module, self.name = module, name

    def forward(self, *inputs: torch.Tensor) -> object:
        return getattr(self.module, self.name)(*inputs)


def _write(path: Path, module: nn.Module, method: str = "forward", **example: torch.Tensor) -> None:
    free = tuple(dict.fromkeys(FREE_AXES.get(name, ()), torch.export.Dim.DYNAMIC) for name in example)
    program = torch.export.export(
        _Method(module, method).eval(), tuple(example.values()), dynamic_shapes=(free,), strict=False
    )
    written = torch.onnx.export(program, input_names=list(example), opset_version=OPSET, verbose=False)
    assert written is not None
    passes.ClearMetadataAndDocStringPass()(
        written.model
    )  # they hold the paths of this machine's source files
    ir.save(written.model, path.with_suffix(".onnx"), external_data=f"{path.name}.onnx.data")


def write_graft(encoder: ImageEncoder, folder: Path) -> None:
    tower, projector = encoder.eyes.tower, encoder.projector or nn.Identity()
    if (module := tower.module(torch.float32)) is None:
        raise ExportError(f"the plugin of its tower, {encoder.spec.plugin}, does not give it as one module")
    folder.mkdir()
    options = {key: encoder.eyes.options[key] for key in ("size", "resample", "mean", "std")}
    image = torch.from_numpy(pixels([Image.new("RGB", (8, 8))], options)).contiguous()
    features = module(image)[0]
    _write(folder / "tower", module, pixels=image)
    _write(folder / "projector", projector, features=features)
    write_json(folder / GRAFT, {"pixels": options, "frame": asdict(tower.frame)})
    if tower.text:
        tower.text.tokenizer.save(str(folder / TEXT_TOKENIZER), pretty=False)
        ids = torch.from_numpy(phrase_ids(tower.text.tokenizer, [*"abc"]))
        _write(folder / "text", tower.text.module(torch.float32), ids=ids)
        _write(
            folder / "evidence",
            projector,
            "evidence",
            phrases=torch.ones(3, features.shape[1]),
            features=features,
        )
        words = {"words": torch.ones(3, 2, features.shape[1]), "earlier": torch.ones(3, 3)}
        words["pooling"] = torch.ones(2, 4, 3)
        _write(folder / "match", projector, "match", **words, features=features, number=torch.tensor([0]))

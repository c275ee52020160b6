"""An export: a package that holds a model's ONNX graph in place of its tensors, and answers without torch."""

import shutil
from pathlib import Path

from zoo.inference.compiling import Compiler
from zoo.model.prompts import PromptEncoder
from zoo.model.samples import Samples
from zoo.model.spec import TOKENIZER, moved
from zoo.model.tokens import Tokens
from zoo.packages.loading import Package
from zoo.packages.model_store import record_seen
from zoo.packages.probes import PROBES, Probes, replay_probes
from zoo.packages.writing import seal
from zoo.plugins.questions import Question
from zoo.progress import logger


def exported(model: Package, scratch: Path, license: str | None) -> Package:
    """The export is in `scratch`. It must first give the answers that the model stores."""
    spec, folder = model.stored.spec, scratch / "package"
    model.stored.weights  # noqa: B018 (an export cannot be exported)
    encoder = PromptEncoder(spec.prompt, Tokens(model.stored.tokenizer_json))
    samples = Samples(encoder, [Question.parse(raw) for raw in spec.questions.values()])
    shutil.copytree(Compiler(model.stored, model.name, model.digest, lambda: samples).export, folder)
    shutil.copyfile(model.folder / TOKENIZER, folder / TOKENIZER)
    if (model.folder / PROBES).is_file():
        shutil.copyfile(model.folder / PROBES, folder / PROBES)
    else:
        Probes.of(model.weights).write(folder)
    if spec.vision and not spec.vision.tower:
        logger.warning(f"The export will refuse images: {spec.base.name}'s own tower has no ONNX graph")
        spec = spec.model_copy(update={"vision": None, "image_temperatures": {}})
    # The graph holds the base's weights, so a folder of this machine need not be named.
    spec = spec.with_files(lambda files: files if files.revision else moved(files, files.name))
    record = model.record | {"exported_from": model.digest} | ({"license": license} if license else {})
    made = Package(model.name, folder, seal(folder, spec, record))
    replay_probes(folder, made.decider(), may_be_empty=True)
    record_seen(made.digest, model.seen_rows)
    return made

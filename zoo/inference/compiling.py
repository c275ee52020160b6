"""Exporting a model and compiling it for a runtime, once: the results are checked, and kept on disk."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from zoo.model.answers import softmax
from zoo.model.samples import Samples
from zoo.model.spec import Agreement
from zoo.model.stored import StoredModel
from zoo.plugins import Device
from zoo.plugins.cpu import cpu_features
from zoo.plugins.errors import ExportError, distribution, error_context, require_extra
from zoo.plugins.graph import VISION
from zoo.plugins.layout import batches
from zoo.plugins.manager import part, part_fingerprints, plugin
from zoo.plugins.questions import Floats
from zoo.plugins.runtime import Runnable, Runtime
from zoo.progress import logger
from zoo.store import Artifact

if TYPE_CHECKING:
    from zoo.model.seeing import Sight
    from zoo.model.weights import Weights

REFERENCE = "onnx"
"""The runtime whose answers in fp32 are checked against torch's, and that the others are checked against."""
CHECK, REFUSAL = "check.json", "refusal.txt"
REVISION = 2
"""Raise this when a change alters the graphs that are written or compiled."""


@cache
def installed(library: str) -> str | None:
    """A distribution's version, or None."""
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def export_step(model: StoredModel, digest: str) -> Artifact:
    tools = {name: installed(name) for name in (distribution(), "torch", "transformers")}
    spec = model.spec
    parts = part_fingerprints(method=spec.method, head=spec.head.kind)
    parts |= {
        name: plugin(name).fingerprint
        for name in (spec.base.plugin, spec.vision and spec.vision.plugin)
        if name
    }
    return Artifact.of("exports", model=digest, revision=REVISION, tools=tools, parts=parts)


def compiled_step(model: StoredModel, digest: str, runtime: str, device: Device) -> Artifact:
    return Artifact.of(
        "compiled",
        graph=[digest, REVISION] if model.is_export else export_step(model, digest).key,
        runtime=[
            runtime,
            part_fingerprints(runtime=runtime),
            *map(installed, part("runtime", runtime).libraries),
        ],
        dtype=device.dtype,
        cpu=cpu_features(),
    )


def read_check(folder: Path) -> Agreement:
    return Agreement.model_validate_json((folder / CHECK).read_bytes())


class Compiler:
    """One model's graph and compiled forms. Those of a model that has no package last as long as this does."""

    def __init__(
        self, model: Weights | StoredModel, name: str, digest: str | None, samples: Callable[[], Samples]
    ) -> None:
        self.model, self.name, self.samples = model, name, cache(samples)
        self.stored = (model, digest) if isinstance(model, StoredModel) and digest else None
        self.is_export = isinstance(model, StoredModel) and model.is_export

    def runnable(self, device: Device) -> Runnable:
        load = partial(self.model.network, device)
        return Runnable(self.name, load, lambda: self.samples().for_calibration(), lambda: self.export)

    def _kept(self, step: Artifact | None, build: Callable[[Path], None]) -> Path:
        """The folder that `build` filled. A refusal is kept as well, so that `auto` does not try again."""

        def attempt(folder: Path) -> None:
            try:
                build(folder)
            except ExportError as error:
                shutil.rmtree(folder)
                folder.mkdir()
                (folder / REFUSAL).write_text(str(error), encoding="utf-8")

        if step:
            step.run(attempt)
            folder = step.folder
        else:
            attempt(folder := Path(tempfile.mkdtemp(prefix="zoo-")))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        if (folder / REFUSAL).is_file():
            raise ExportError((folder / REFUSAL).read_text(encoding="utf-8"))
        return folder

    @cached_property
    def export(self) -> Path:
        """The folder of the graph."""
        if isinstance(self.model, StoredModel) and self.is_export:
            return self.model.folder
        with error_context(f"{self.name} cannot be exported to ONNX"):
            return self._kept(self.stored and export_step(*self.stored), self._write_graph)

    def _write_graph(self, folder: Path) -> None:
        if isinstance(self.model, StoredModel):
            self.model.weights  # noqa: B018 (it says what a lite install lacks)
        for library in ("onnxscript", "onnx_ir"):
            require_extra(library, "Exporting to ONNX", "onnx")
        from zoo.export.writing import check_graph, write_graph
        from zoo.hardware import choose_device

        logger.info(f"Exporting {self.name} to ONNX, once")
        device = choose_device("cpu", "fp32")
        network = self.model.network(device)
        write_graph(network, folder)
        runtime = cache(
            lambda: part("runtime", REFERENCE)(replace(self.runnable(device), export=lambda: folder), device)
        )
        samples = self.samples()
        check_graph(network, lambda prompts: runtime().logits(prompts), samples.of_every_shape())
        if graft := self.graft(folder):

            def with_own_features(_prompts: object) -> Floats:
                runtime().image_encoder = graft
                return runtime().logits(samples.with_images(graft))

            check_graph(network, with_own_features, [samples.with_images(network.image_encoder)])

    def graft(self, folder: Path) -> Sight | None:
        """The graft whose graphs are in an export's folder, if it has one."""
        if not (vision := self.model.spec.vision) or not (folder / VISION).is_dir():
            return None
        require_extra("PIL", f"{self.name}, which takes images,", "images")  # the full distribution has it
        from zoo.inference.exported_images import ExportedGraft

        return ExportedGraft(vision, folder / VISION, part("runtime", REFERENCE).open_graph)

    def compiled(self, runtime: str, device: Device) -> tuple[Runnable, Agreement | None]:
        """The model as a runtime of exports takes it, and how that runtime's answers compare with fp32's."""
        runnable = self.runnable(device)
        if self.is_export and (runtime, device.dtype) == (REFERENCE, "fp32"):
            return runnable, None

        def build(folder: Path) -> None:
            logger.info(f"Compiling {self.name} for {runtime} in {device.dtype}, once")
            kind, inside = part("runtime", runtime), replace(runnable, compiled=folder)
            kind.compile(inside, device)
            check = self._check(kind(inside, device), device)
            (folder / CHECK).write_text(check.model_dump_json(), encoding="utf-8")

        self.export  # noqa: B018 (its refusal is not this runtime's)
        with error_context(f"{self.name} cannot run in {runtime}"):
            folder = self._kept(self.stored and compiled_step(*self.stored, runtime, device), build)
        return replace(runnable, compiled=folder), read_check(folder)

    def _check(self, runtime: Runtime, device: Device) -> Agreement:
        spec, asked, exact = self.model.spec, self.samples().for_precision(), replace(device, dtype="fp32")
        reference = part("runtime", REFERENCE)(self.runnable(exact), exact)
        differences, changed = [], 0
        for indices in batches([prompt for prompt, _ in asked], runtime.pass_tokens):
            prompts = [asked[index][0] for index in indices]
            questions = [question for index in indices for question in asked[index][1]]
            for question, *pair in zip(
                questions, reference.logits(prompts), runtime.logits(prompts), strict=True
            ):
                right, found = (
                    softmax(logits[: len(question.names)], spec.temperature(question.type, False, dtype))
                    for logits, dtype in zip(pair, ("fp32", device.dtype), strict=True)
                )
                differences.append(np.abs(right - found).max())
                changed += int(right.argmax() != found.argmax())
        if not differences or not np.isfinite(differences).all():
            return Agreement(rows=len(differences), changed=len(differences))
        return Agreement(rows=len(differences), changed=changed, largest_difference=float(max(differences)))

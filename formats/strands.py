"""Strands Decider checkpoints, and the models published in that format."""

from pathlib import Path
from typing import Any

from zoo.plugins import Portable, hookimpl

CONFIGS = ("strands_decider_config.json", "hobson_config.json")
FILES = (
    *CONFIGS,
    *("head.safetensors", "slot_head.pt", "lora/adapter_config.json", "lora/adapter_model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "provenance.json"),
    *("projector_config.json", "projector.safetensors"),
)
SUMS = ("MANIFEST.sha256", "SHA256SUMS")


@hookimpl
def zoo_registry() -> Path:
    return Path(__file__).with_name("published.toml")


@hookimpl
def zoo_package_files(folder: Path) -> list[str] | None:
    present = [name for name in (*FILES, *SUMS) if (folder / name).is_file()]
    return present if set(CONFIGS) & set(present) else None


@hookimpl
def zoo_read_package(folder: Path, options: dict[str, Any]) -> Portable:
    from zoo.formats._strands_read import check_sums, read

    for sums in SUMS:
        check_sums(folder, sums, FILES)
    return read(folder, next(folder / name for name in CONFIGS if (folder / name).is_file()), options)


@hookimpl
def zoo_write_package(model: Portable, folder: Path) -> list[str]:
    from zoo.formats._strands_write import write, write_sums

    notes = write(model, folder, CONFIGS[0])
    write_sums(folder, SUMS[0], FILES)
    return notes

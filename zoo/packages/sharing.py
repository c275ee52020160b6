"""`zoo pack`, `add`, `push` and `verify`."""

from pathlib import Path
from typing import cast

from zoo.data.arguments import StrPath, public
from zoo.files import file_digest
from zoo.model.spec import read_spec
from zoo.packages.archive import check_unused, export
from zoo.packages.foreign import writer
from zoo.packages.hub import hub_repository, push_to_hub
from zoo.packages.loading import Package, find_model
from zoo.packages.model_store import check_name_is_free, copy_to_store, give_name, scratch_folder
from zoo.packages.sums import package_files, visible_files
from zoo.packages.upload import push_to_signed, push_to_store
from zoo.plugins.errors import CheckError, DamageError, InputError, error_context
from zoo.progress import logger
from zoo.registry import read_registry
from zoo.registry.fields import ref_kind
from zoo.results import AddResult, PackResult, PushResult, VerifyResult
from zoo.urls import is_http, is_url, shown

NATIVE_FORMAT, ONNX_FORMAT = "zoo", "onnx"


def _outside(model: Package) -> list[str]:
    """The folders of this machine that a package needs."""
    sources = (Path(files.source) for files in read_spec(model.folder).checkpoints.values())
    return [str(path) for path in sources if path.is_absolute() and path.parent != model.folder.resolve()]


def _to_send(model: Package, scratch: Path, with_base: bool, license: str | None) -> Package:
    if (with_base and not model.stored.is_export) or license:
        from zoo.packages.bundling import repacked

        model = repacked(model, scratch, with_base, license)
    for path in _outside(model):
        logger.warning(
            f"The package names the folder {path}, and loads only where that exists; --with-base avoids both"
        )
    return model


@public
def pack(
    model: StrPath,
    out: StrPath,
    *,
    with_base: bool = False,
    format: str = NATIVE_FORMAT,
    license: str | None = None,
) -> PackResult:
    """Copy a model out as a package.

    Args:
        model: A registry name, a package, a URL or a Hub id.
        out: An archive if it ends in `.tar`, and else a folder.
        with_base: Whether to include the base's kept layers and any tower, so that it loads offline.
        format: `zoo`; `onnx`, which answers without torch; or the name of a format plugin.
        license: The licence for the model card, such as `apache-2.0`.
    """
    out, other = Path(out), None if format in (NATIVE_FORMAT, ONNX_FORMAT) else writer(format)
    if other and (with_base or license):
        raise InputError(
            f"--with-base and --license apply only to the formats {NATIVE_FORMAT} and {ONNX_FORMAT}"
        )
    check_unused(out)
    found = find_model(model)
    with scratch_folder() as scratch:
        if other:
            from zoo.packages.portable import to_portable

            base = Path(found.weights.spec.base.source)
            with error_context(found.name):
                if base.parent == found.folder.resolve():
                    raise InputError(
                        f"its base is inside its package, which the {format} format cannot express"
                    )
                notes = other.ask("write_package", model=to_portable(found.weights), folder=scratch)
            for note in [*notes, *([f"The checkpoint names the folder {base}."] * base.is_absolute())]:
                logger.info(note)
            export(scratch, out, visible_files(scratch))
        elif format == ONNX_FORMAT:
            from zoo.packages.exporting import exported

            found = exported(found, scratch, license)
            export(found.folder, out)
        else:
            found = _to_send(found, scratch, with_base, license)
            export(found.folder, out)
    sha256 = file_digest(out) if out.is_file() else None
    return {"candidate": found.reference, "path": str(out), "format": format, "sha256": sha256}


@public
def add(source: StrPath, name: str | None = None, *, replace: bool = False) -> AddResult:
    """Copy a package into `ZOO_HOME`, and give it a name.

    Args:
        source: A package folder or archive, a URL, or a Hub id.
        name: The name to load it by. By default, that of its file.
        replace: Whether to take the name from the model that has it.
    """
    registry = read_registry()
    is_path = ref_kind(source) == "path"  # a folder may share a model's name
    found = find_model(Path(source) if is_path else source, registry)
    name = name or found.name
    replace = replace or (not is_path and name == source)  # the name is this model's already
    check_name_is_free(name, registry, replace, found.digest)
    spec = found.stored.spec if found.stored.is_export else found.weights.spec
    missing = [path for path in _outside(found) if not Path(path).is_dir()]
    for path in missing:
        logger.warning(
            f"{name} cannot answer until the folder {path} exists; a package made with --with-base needs none"
        )
    candidate = give_name(
        name, copy_to_store(found.folder, found.digest), replace, f"added; on {spec.base.name}"
    )
    return {"name": name, "candidate": candidate, "missing": missing}


@public
def push(
    model: StrPath,
    url: str,
    *,
    with_base: bool = False,
    license: str | None = None,
    public: bool = False,
    replace: bool = False,
    verify_url: str | None = None,
) -> PushResult:
    """Upload a package, and check what arrived.

    Args:
        model: A registry name, a package, a URL or a Hub id.
        url: `hf://org/name`, an fsspec URL, or a presigned URL.
        with_base: Whether to include the base's kept layers and any tower, so that it loads offline.
        license: The licence for the model card, such as `apache-2.0`.
        public: Whether a new Hub repository is public.
        replace: Whether to write over what is there.
        verify_url: Where to read a presigned upload back from.
    """
    if not is_url(url):
        raise InputError(
            f"{shown(url)} is not a URL: use hf://org/name for the Hub, or `zoo pack` for a local path"
        )
    repository, revision = hub_repository(url) or (None, None)
    if revision:
        raise InputError(f"{url}: a push goes to the main branch, so leave out @{revision}")
    if public and not repository:
        raise InputError("--public applies only to the Hub")
    if verify_url and (repository or not is_http(url) or not is_http(verify_url)):
        raise InputError("--verify-url takes an http or https URL, and applies only to a presigned upload")
    found = find_model(model)
    with scratch_folder() as scratch:
        found = _to_send(found, scratch, with_base, license)
        candidate, address = found.reference, shown(url)
        if repository:
            commit = push_to_hub(found.folder, repository, f"Add {candidate}", public, replace)
            return cast(PushResult, {"candidate": candidate, **commit})
        if not is_http(url) and not url.endswith(".tar"):
            files = {name: found.folder / name for name in package_files(found.folder)}
            return {"candidate": candidate, "url": address, "verified_by": push_to_store(files, url, replace)}
        archive = scratch / f"{Path(address).stem or 'package'}.tar"
        export(found.folder, archive)
        check = (
            push_to_signed(archive, url, verify_url)
            if is_http(url)
            else push_to_store({"": archive}, url, replace)
        )
        return {"candidate": candidate, "url": address, "sha256": file_digest(archive), "verified_by": check}


@public
def verify(model: StrPath, *, device: str | None = None, precision: str = "auto") -> VerifyResult:
    """Check a package's sums, load it, and replay its stored requests. A mismatch raises `CheckError`.

    Args:
        model: A registry name, a package, a URL or a Hub id.
        device: `cpu`, `cuda`, `cuda:1` and so on. By default, a GPU if there is one.
        precision: `auto`, which is fp32 where that fits in memory, or `fp32`, `bf16`, `fp16` or `int8`.
    """
    from zoo.packages.probes import replay_probes

    try:
        found = find_model(model)
        decider = found.decider(
            device, found.exact_precision(device) if precision == "auto" else precision, found.own_runtime
        )
        return cast(VerifyResult, {"candidate": found.reference, **replay_probes(found.folder, decider)})
    except DamageError as error:
        raise CheckError(str(error)) from None

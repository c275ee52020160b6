"""What all registry entries share: strict keys, paths relative to their file, and readable errors."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from zoo.plugins.errors import InputError, unknown

FILE_ENDINGS = (".jsonl", ".json", ".gz", ".csv", ".tsv", ".xlsx", ".parquet", ".tar", ".zip")


def _localise(value: str, info: ValidationInfo) -> str:
    """Registry names and Hub ids stay as they are; a path becomes absolute."""
    context = info.context or {}
    if "folder" not in context or value in context.get("names", ()) or "://" in value or not value:
        return value
    try:
        path = context["folder"] / Path(value).expanduser()
        is_path = value.startswith((".", "~", "/")) or value.lower().endswith(FILE_ENDINGS) or path.exists()
        return str(path.resolve()) if is_path else value
    except (OSError, RuntimeError) as error:  # too long, a loop of links, or an unknown user's home
        raise InputError(f"{value!r:.80} cannot be a path: {getattr(error, 'strerror', error)}") from None


Ref = Annotated[str, AfterValidator(_localise)]
"""A registry name, a Hub id, or a path relative to the entry's file."""
Refs = Annotated[list[Ref], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True, populate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, raw: Any) -> Any:
        if isinstance(raw, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in raw:
                if key not in known:
                    raise unknown("key", str(key), known)
        return raw

    def dump(self) -> dict[str, Any]:
        """The keys that were given."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


M = TypeVar("M", bound=BaseModel)


def validated(model: type[M], raw: Any, where: str = "", context: dict[str, Any] | None = None) -> M:
    try:
        return model.model_validate(raw, context=context)
    except ValidationError as report:
        raise explained(report, where) from None


def explained(report: ValidationError, where: str) -> InputError:
    """pydantic's report as one sentence that names the key and the value."""
    error = report.errors()[0]
    cause = error["msg"].removeprefix("Value error, ")
    if error["type"] not in ("value_error", "missing"):
        cause += f"; got {error['input']!r:.80}"
    key = ".".join(map(str, error["loc"]))
    return InputError(": ".join(part for part in (where, key, cause) if part))

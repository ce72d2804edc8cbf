"""Read, validate, create and update the workspace's pipeline.yaml."""

import io
import json
import os
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import lru_cache
from os.path import expanduser
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, CommentedMap

from vsfg_pipeline.config.settings import Settings
from vsfg_pipeline.config.weights import classify_weights, resolve_weights_name
from vsfg_pipeline.utils.atomic import write_text
from vsfg_pipeline.utils.errors import VsfgError, format_suggestion

PROFILES_DIRECTORY = Path(__file__).with_name("profiles")
PATH_KEY = "weights"  # A relative path under this key is resolved against the location where it was specified.
_CLOTHING_STATIC_MIN_FRAMES = 1_000_000_000


def read_settings(path: Path) -> Settings:
    settings = _validate_settings(_resolve_paths(_read_yaml(path, _parse_yaml_cached), path.parent.parent), str(path))
    return _upgrade_clothing_settings(settings)


def _upgrade_clothing_settings(settings: Settings) -> Settings:
    """Set `labels.names_are_taxa` to false for a file that the clothing profile wrote before that key existed.

    The file does not name its profile, so this tests two values that only the clothing profile combines.
    """
    is_clothing = settings.training.is_instance_retrieval and settings.static.min_frames == _CLOTHING_STATIC_MIN_FRAMES
    if not is_clothing or "names_are_taxa" in settings.labels.model_fields_set:
        return settings
    return settings.model_copy(update={"labels": settings.labels.model_copy(update={"names_are_taxa": False})})


def create_config(path: Path, profile: str, assignments: Iterable[str]) -> None:
    """Write all settings with comments. KEY=VALUE `assignments` override `profile`, which overrides defaults."""
    _write_yaml(path, _to_commented_map(_apply_assignments(_load_profile(profile), assignments)))


def _load_profile(profile: str) -> dict[str, Any]:
    """Return the values of `profile`, merged over those of the bundled profile that its `based_on` names."""
    bundled_profiles = {file.stem: file for file in PROFILES_DIRECTORY.glob("*.yaml")}
    profile_path = bundled_profiles.get(profile, Path(profile))
    if not profile_path.is_file():
        raise VsfgError(
            f"'{profile}' is neither a profile nor a YAML file. {format_suggestion(profile, bundled_profiles)}"
        )
    values = _resolve_paths(_read_yaml(profile_path), profile_path.parent)
    if base := str(values.pop("based_on", "")):
        if base not in bundled_profiles:
            raise VsfgError(f"{profile_path}: based_on cannot be '{base}'. {format_suggestion(base, bundled_profiles)}")
        values = _merge_values(_load_profile(base), values)
    _validate_settings(values, str(profile_path))
    return values


def _merge_values(base: Any, overrides: Any) -> Any:
    if isinstance(base, dict) and isinstance(overrides, dict):
        return base | {key: _merge_values(base.get(key), value) for key, value in overrides.items()}
    return overrides


def update_config(path: Path, assignments: Iterable[str]) -> None:
    """Apply KEY=VALUE `assignments`, preserving comments. If one is invalid, the file is left unchanged."""
    values = _read_yaml(path)
    _apply_assignments(values, assignments, str(path))
    _write_yaml(path, values)


def list_weight_files(settings: Settings) -> dict[str, Path]:
    """Return the user-supplied weights files, by setting key."""
    detector, encoder = settings.detector.weights, settings.encoder.weights
    files_by_key = {"detector.weights": classify_weights(detector) == "file" and detector, "encoder.weights": encoder}
    return {key: Path(file) for key, file in files_by_key.items() if file}


def _apply_assignments(values: MutableMapping[str, Any], assignments: Iterable[str], source: str = "--set") -> Settings:
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise VsfgError(f"'{assignment}' is not KEY=VALUE. For example: index.kind=flat")
        *sections, name = key.strip().split(".")
        section = values
        for part in sections:
            if not isinstance(section.get(part), dict):
                section[part] = {}
            section = section[part]
        value = text if name == PATH_KEY and text != "null" else _parse_yaml(text, assignment)
        section.update(
            _resolve_paths({name: resolve_weights_name(text) if key == "detector.weights" else value}, Path.cwd())
        )
    return _validate_settings(_resolve_paths(values, Path.cwd()), source)


def _resolve_paths(values: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Return a copy of `values` with existing weights paths resolved against `directory`, and without null sections."""
    copy: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            copy[key] = _resolve_paths(value, directory)
        elif key == PATH_KEY and isinstance(value, str) and os.path.isfile(file := directory / expanduser(value)):
            copy[key] = str(file.resolve())
        elif value is not None or key not in Settings.model_fields:
            copy[key] = value
    return copy


def _parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        values = YAML().load(text)
        json.dumps(values, default=str, ensure_ascii=False).encode()  # Rejects cycles and non-scalar keys.
        return values
    except Exception as error:  # The parser also propagates the exceptions of int(), date() and other constructors.
        raise VsfgError(f"{source} is not valid YAML in UTF-8. Correct it and try again:\n{error}") from error


_parse_yaml_cached = lru_cache(maxsize=4)(
    _parse_yaml
)  # A run opens its workspace many times. Do not mutate the result.


def _read_yaml(path: Path, parse: Callable[[bytes, str], Any] = _parse_yaml) -> MutableMapping[str, Any]:
    try:
        values = parse(path.read_bytes(), str(path))
    except FileNotFoundError as error:
        raise VsfgError(f"{path} does not exist. Restore it, or write the defaults again with `vsfg init`.") from error
    if not isinstance(values, dict | None):
        raise VsfgError(f"{path} should hold sections of settings, such as 'index:' with 'kind: flat' indented below.")
    return values or CommentedMap()


def _write_yaml(path: Path, values: Mapping[str, Any]) -> None:
    """Write `values`. Weights paths inside the workspace are made relative, so that the workspace can be moved."""
    root = path.parent.parent
    for section in values.values():
        if isinstance(section, dict) and (file := Path(section.get(PATH_KEY) or "")).is_relative_to(root):
            section[PATH_KEY] = f"./{file.relative_to(root).as_posix()}"
    yaml, text = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    yaml.dump(values, text)
    write_text(path, text.getvalue())


def _to_commented_map(section: BaseModel, indent: int = 0) -> CommentedMap:
    values = CommentedMap()
    json_values = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        is_section = isinstance(value, BaseModel)
        values[name] = _to_commented_map(value, indent + 2) if is_section else json_values[name]
        comment = field.description or (type(value).__doc__ if is_section else None) or ""
        gap = "\n" if is_section and not indent and len(values) > 1 else ""
        values.yaml_set_comment_before_after_key(name, before=gap + " ".join(comment.split()), indent=indent)
    return values


def _validate_settings(values: Mapping[str, Any], source: str) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise VsfgError(
            "\n".join(f"{source}: {_format_validation_error(details)}" for details in error.errors())
        ) from error


def _format_validation_error(details: ErrorDetails) -> str:
    key = ".".join(map(str, details["loc"]))
    fields = _get_field_types(Settings)
    if details["type"] == "extra_forbidden":
        parent, _, name = key.rpartition(".")
        siblings = {field_key.rpartition(".")[2] for field_key in fields if field_key.rpartition(".")[0] == parent}
        if misplaced := [field_key for field_key in fields if field_key.endswith(f".{name}")]:
            return f"'{key}' is not a setting. Did you mean '{misplaced[0]}'?"
        return f"'{key}' is not a setting. {format_suggestion(name, siblings)}"
    if details["type"] == "literal_error" and key in fields:
        return f"{key} cannot be '{details['input']}'. {format_suggestion(details['input'], get_args(fields[key]))}"
    if details["type"] == "model_type":
        child_keys = [field_key for field_key in fields if field_key.startswith(f"{key}.")]
        return f"'{key}' is a section, not a setting. {format_suggestion(key, child_keys)}"
    if details["input"] is None:
        return f"{key} has no value. Give it one, or delete its line for the default."
    if isinstance(details["input"], dict):
        return f"{key}: {details['msg']}"
    return f"{key} cannot be '{details['input']}'. {details['msg']}."


def _get_field_types(section: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    """Return the type of every section and setting, by dotted key."""
    field_types = {}
    for name, field in section.model_fields.items():
        field_types[prefix + name] = annotation = field.annotation
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            field_types |= _get_field_types(annotation, f"{prefix}{name}.")
    return field_types

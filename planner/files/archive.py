"""A JSON manifest and the data files that it names. Replacing the manifest commits a save."""

import contextlib
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from planner.errors import PlanError
from planner.files import tensors
from planner.files.names import key_difference

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Format:
    stem: str  # of the files' names
    version: int
    writer: str  # the call that writes it

    @property
    def name(self) -> str:
        return f"backward-planner {self.stem}"

    @property
    def manifest(self) -> str:
        return f"{self.stem}.json"

    def owns(self, name: Any, suffixes: str = "safetensors|export") -> bool:
        """Whether a save could have given this name."""
        return bool(re.fullmatch(rf"{self.stem}-[0-9a-f]{{32}}\.({suffixes})", str(name)))


@dataclass
class Tensors:
    """Collects arrays to write."""

    stored: dict[str, Any] = field(default_factory=dict)
    descriptions: dict[str, tensors.Description] = field(default_factory=dict)

    def add(self, name: str, array: Any) -> str:
        """Returns the name that the array got."""
        name = name.encode(errors="backslashreplace").decode()
        while name in self.stored:
            name += "'"
        self.stored[name], self.descriptions[name] = tensors.encode(array)
        return name


def write(
    folder: Folder,
    kind: Format,
    contents: Mapping[str, Any],
    arrays: Tensors,
    program: bytes | None = None,
) -> None:
    import safetensors.numpy

    folder, token = _as_path(folder), f"{kind.stem}-{uuid.uuid4().hex}"
    staging = folder / f"{token}.partial"
    files = {"tensors": f"{token}.safetensors"} | (
        {"program": f"{token}.export"} if program else {}
    )
    manifest = {"format": kind.name, "format_version": kind.version, "files": files, **contents}
    manifest |= {"program_crc32": zlib.crc32(program)} if program else {}
    text = json.dumps(manifest | {"tensors": arrays.descriptions}, indent=1) + "\n"
    is_staged = False
    try:
        folder.mkdir(parents=True, exist_ok=True)
        replaced = _files_of_earlier_save(folder, kind)
        for left_over in folder.iterdir():
            if kind.owns(left_over.name, "partial"):
                shutil.rmtree(left_over, ignore_errors=True)
        staging.mkdir()
        (staging / kind.manifest).write_text(text, encoding="utf-8")
        is_staged = True
        safetensors.numpy.save_file(arrays.stored, staging / files["tensors"])
        # safetensors makes its file private, whatever the umask says.
        shutil.copymode(staging / kind.manifest, staging / files["tensors"])
        if program:
            (staging / files["program"]).write_bytes(program)
        for name in (*files.values(), kind.manifest):
            _flush(staging / name)
        for name in (*files.values(), kind.manifest):
            os.replace(staging / name, folder / name)
            _flush(folder)
    except (OSError, safetensors.SafetensorError) as error:
        raise PlanError(
            f"{kind.writer} could not write to {str(folder)!r}: {error}. An earlier save there is "
            "still whole. Free some space, or give a folder that can be written."
        ) from error
    finally:
        if is_staged and (staging / kind.manifest).exists():
            _remove(folder, *files.values())
        shutil.rmtree(staging, ignore_errors=True)
    _remove(folder, *replaced)


class Archive:
    """An open save, whose arrays have been checked against its manifest."""

    def __init__(self, folder: Folder, kind: Format) -> None:
        self._folder, self._kind = _as_path(folder), kind
        self.path = self._folder / kind.manifest
        with self.reading():
            if not self.path.exists():
                raise PlanError(
                    f"There is no {kind.manifest} in {str(self._folder)!r}. Give the folder that "
                    f"{kind.writer} wrote."
                )
            self.contents: dict[str, Any] = json.loads(self.path.read_bytes())
            self._check_format()
            self.arrays = self._read_arrays()

    @contextlib.contextmanager
    def reading(self, path: Path | None = None) -> Iterator[None]:
        """Inside it, the errors that unexpected contents cause are put down to the file."""
        import safetensors

        unexpected = LookupError, ValueError, TypeError, AttributeError, RecursionError
        try:
            yield
        except (OSError, safetensors.SafetensorError, *unexpected) as error:
            raise self._damage(path or self.path, f"{type(error).__name__}: {error}") from error

    def program(self) -> bytes:
        path = self._file("program")
        with self.reading(path):
            data = path.read_bytes()
            if zlib.crc32(data) != self.contents["program_crc32"]:
                raise ValueError("its checksum differs")
        return data

    def _check_format(self) -> None:
        kind, version = self._kind, self.contents["format_version"]
        if self.contents["format"] != kind.name:
            raise PlanError(f"{self.path} was not written by {kind.writer}. Give its folder.")
        if version > kind.version:
            raise PlanError(
                f"{self.path} has format version {version}, newer than the version {kind.version} "
                "that this release reads. Upgrade backward-planner."
            )

    def _file(self, role: str) -> Path:
        name = self.contents["files"][role]
        if not self._kind.owns(name):
            raise self._damage(self.path, f"{name!r} is not the name of one of its files")
        return self._folder / str(name)

    def _read_arrays(self) -> dict[str, Any]:
        import safetensors.numpy

        path, descriptions = self._file("tensors"), self.contents["tensors"]
        with self.reading(path):
            stored = safetensors.numpy.load_file(path)
        if difference := key_difference(descriptions, stored):
            raise self._damage(path, f"it {difference}")
        arrays = {}
        for name, description in descriptions.items():
            try:
                arrays[name] = tensors.decode(stored[name], description)
            except ValueError as error:
                raise self._damage(path, f"for {name!r}, {error}") from None
        return arrays

    def _damage(self, path: Path, reason: str) -> PlanError:
        return PlanError(
            f"{path} is truncated, damaged or unreadable ({reason}). Copy the whole folder again, "
            "or use another save."
        )


def _as_path(folder: Any) -> Path:
    try:
        return Path(os.fsdecode(folder))
    except TypeError:
        raise PlanError(f"folder is a {type(folder).__name__}. Give a path.") from None


def _files_of_earlier_save(folder: Path, kind: Format) -> list[str]:
    """Raises if the manifest's name is taken by someone else's file."""
    path = folder / kind.manifest
    text = path.read_bytes() if path.exists() else b""
    try:
        manifest = json.loads(text)
        if manifest["format"] == kind.name:
            return list(filter(kind.owns, manifest["files"].values()))
    except (ValueError, LookupError, TypeError, AttributeError):
        opening = json.dumps({"format": kind.name}, indent=1).encode().removesuffix(b"\n}")
        if opening.startswith(text[: len(opening)]):  # There is none, or a damaged one of ours.
            return []
    raise PlanError(
        f"{path} was not written by {kind.writer}, and would be overwritten. Move it, or save to "
        "another folder."
    )


def _flush(path: Path) -> None:
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(folder: Path, *names: str) -> None:
    for name in names:
        with contextlib.suppress(OSError):
            (folder / name).unlink()

"""What the learned presses share: finding, checking and remembering an artefact."""

import os
import pickle
import shlex
import threading
import warnings
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar

from safetensors import SafetensorError
from safetensors.torch import load_file

from kvpress_like.kv.identity import ModelIdentity
from kvpress_like.model.architecture import per_architecture
from kvpress_like.model.identity.fingerprint import identify
from kvpress_like.support.namesakes import ours

from .artefact import Artefact, file_name, find, read_header, stored
from .downloads import Unavailable
from .shape import Shape

PathLike = str | os.PathLike[str]
WEIGHTS = "model.safetensors"
UNREADABLE = (OSError, ValueError, TypeError, LookupError, RuntimeError, EOFError, SafetensorError, pickle.PickleError)

KEPT_ARTEFACTS = 16

# Copies of a press get the very same tensors, which lets the ratios of a sweep share their scores.
_artefacts: OrderedDict[Hashable, Mapping[str, Any]] = OrderedDict()
"""The latest that were loaded, by all that they depend on."""
_lock = threading.RLock()
shape_of = per_architecture(Shape.of)


class Learned:
    """Loads from `path`, else from what `calibrate` stored for the model, else from the authors' publication.

    A subclass says what its artefact is called (`kind`), where it is published (`download`), how the published form
    is read (`read_published`), and which attributes it becomes (`unpack`).
    """

    path: PathLike | None

    holder: ClassVar[str]
    """The attribute that holds the artefact. A value that the user assigned to it is left alone."""
    published_form: ClassVar[str] = f"a folder with {WEIGHTS}"
    derived: ClassVar[tuple[str, ...]] = ()
    """The fields that each run works out from the artefact and the model."""

    __loaded: Mapping[str, Any] = {}

    @property
    def kind(self) -> str:
        """The name that `calibrate` knows this artefact by."""
        raise NotImplementedError

    def download(self, model_id: str, shape: Shape) -> Path:
        raise NotImplementedError

    def read_published(self, path: Path) -> Artefact:
        return Artefact(load_file(path / WEIGHTS if path.is_dir() else path))

    def unpack(self, artefact: Artefact, shape: Shape) -> dict[str, Any]:
        """The press's attributes. A ValueError says why the artefact does not fit."""
        raise NotImplementedError

    @property
    def source(self) -> str | None:
        """The file or folder that was loaded last."""
        return self.__loaded.get("source")

    @property
    def given_path(self) -> PathLike | None:
        return self.path

    def validate(self) -> None:
        super().validate()  # type: ignore[misc]
        if not isinstance(self.given_path, str | os.PathLike | None):
            raise TypeError(f"path must be a file or a folder, not {self.given_path!r:.60}")

    def post_init_from_model(self, model: Any) -> None:
        super().post_init_from_model(model)  # type: ignore[misc]
        assigned = self.__assigned
        with _lock:
            if not assigned(ours(self).holder):
                values = ours(self).load(model)
                vars(self).update({n: v for n, v in values.items() if n != "source" and not assigned(n)})
                self.__loaded = values

    def provenance(self) -> tuple[dict[str, Any], list[Path]]:
        """What decides the artefact beside the model: the attributes that the user assigned, and the files."""
        names = (one.name for one in fields(self) if not one.init and not one.compare)  # type: ignore[arg-type]
        own = {name: getattr(self, name) for name in names if name not in ours(self).derived and self.__assigned(name)}
        return own, [] if self.holder in own else self.__files()

    def __assigned(self, name: str) -> bool:
        value = getattr(self, name, None)
        return value is not None and value is not self.__loaded.get(name)

    def __path(self) -> Path | None:
        return None if self.given_path is None else Path(self.given_path).expanduser().absolute()

    def __files(self) -> list[Path]:
        path = self.__path()
        files = stored(self.kind) if path is None else sorted(path.iterdir()) if path.is_dir() else [path]
        return [file for file in files if file.is_file()]

    def load(self, model: Any) -> Mapping[str, Any]:
        """The attributes for this model. Files are read again only when they change."""
        path = self.__path()
        if path is not None and not path.exists():
            raise FileNotFoundError(f"{type(self).__name__} finds nothing at {path}. {self.remedy(model, path)}")
        stamp = tuple((file, file.stat().st_mtime_ns, file.stat().st_size) for file in self.__files())
        origin = self.origin(model.config.name_or_path) if path is None else path
        identity, placement = identify(model, whole=False), {(w.device, w.dtype) for w in model.parameters()}
        key = self.kind, origin, stamp, identity.name, identity.weights, identity.digest, frozenset(placement)
        with _lock:
            values = _artefacts[key] = _artefacts.pop(key) if key in _artefacts else self._load(model, path)
            if len(_artefacts) > KEPT_ARTEFACTS:
                _artefacts.popitem(last=False)
        return values

    def origin(self, model_id: str) -> Hashable:
        """Whatever, beside the kind, chooses among published artefacts."""
        return model_id

    def _load(self, model: Any, path: Path | None) -> dict[str, Any]:
        identity, shape = identify(model), shape_of(model)
        if (path := path or find(self.kind, identity)) is None:
            return self.obtain(model, shape)
        if (path / file_name(self.kind)).is_file():
            path /= file_name(self.kind)
        return self._open(model, path, shape, identity)

    def obtain(self, model: Any, shape: Shape) -> dict[str, Any]:
        """The attributes, when no path is given and nothing is stored."""
        name = model.config.name_or_path
        try:
            if not name:
                raise Unavailable("the model has no name to look up")
            path = self.download(name, shape)
        except Unavailable as error:
            raise self.missing(model, error) from error
        return self._open(model, path, shape)

    def _open(self, model: Any, path: Path, shape: Shape, known: ModelIdentity | None = None) -> dict[str, Any]:
        header, identity = read_header(path), known or identify(model, whole=False)
        try:
            if header is not None and header.kind != self.kind:
                raise ValueError(f"it was calibrated for {header.kind}, and this press reads {self.kind}")
            try:
                artefact = self.read_published(path) if header is None else Artefact(load_file(path), header.settings)
            except UNREADABLE as error:
                reason = str(error).partition("\n")[0][:200]
                raise ValueError(f"it is not a calibration file or {self.published_form} ({reason})") from error
            # Copies, so that the press does not depend on a mapping of the file.
            artefact = Artefact({name: one.clone() for name, one in artefact.tensors.items()}, artefact.settings)
            values = self.unpack(artefact, shape)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{type(self).__name__} cannot use {path} with {identity.name}: {error}. {self.remedy(model)}"
            ) from error
        if header is not None and (difference := header.model.difference(identity)):
            # A fine-tuned model may do well with its parent's artefact, so that is the user's decision.
            message = f"{path} was calibrated for another model ({header.model.name}) than {identity.name}"
            warnings.warn(f"{message}: {difference}", stacklevel=2)
        return {**values, "source": str(path)}

    def missing(self, model: Any, reason: Exception) -> FileNotFoundError:
        name = model.config.name_or_path or type(model).__name__
        return FileNotFoundError(f"{type(self).__name__} has no artefact for {name}: {reason}. {self.remedy(model)}")

    def remedy(self, model: Any, output: Path | None = None) -> str:
        """The end of a message about an artefact that is missing or does not fit."""
        words = ["kvpress-like", "calibrate", self.kind, "--model", model.config.name_or_path or "MODEL"]
        words += ["--text", "FILE", *([] if output is None else ["--output", str(output)])]
        return f"Make one from any long text with: {shlex.join(words)}"

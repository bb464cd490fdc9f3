"""Which model made a context or a calibration. `model/identity/fingerprint.py` fills it in."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from .weights import ROUNDING, Checksum, Weights, differ

UNKNOWN = "----"
QUANTISED = 0.6  # 2-bit weights are off by about 0.4 of their size, and another model's by 1.4
QUANTISED_TO = {8: 0.08, 4: 0.3}  # with at least so many bits
OUTLIER = 6  # times as much, in any one module


@dataclass(frozen=True)
class ModelIdentity:
    """It is stored, so how it is computed is part of the file formats. Format 1 has only the first three fields."""

    name: str
    """For messages only: a copy of the model under another name is the same model."""
    settings: dict[str, Any]
    weights: str
    """Four hex digits for each weight matrix of the decoder layers, or `UNKNOWN` if it is quantised or offloaded."""
    samples: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """A few values of each module's weight."""
    estimates: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The same for quantised modules."""
    adapters: Mapping[str, str] | None = None
    """A digest of each adapter that was switched on; None if that is not known."""
    dtype: str | None = None
    whole: Weights | None = field(default=None, repr=False)
    """Checksums of every weight. Files from before they were taken have none."""

    def as_json(self) -> dict[str, Any]:
        """For a file's header. The checksums stand apart, where a release that does not know them passes over them."""
        known = asdict(replace(self, whole=None))
        del known["whole"]
        return {"model": known, "model_weights": self.whole and vars(self.whole)}

    @classmethod
    def from_json(cls, header: Mapping[str, Any]) -> "ModelIdentity":
        whole = header.get("model_weights")
        return cls(**header["model"], whole=Weights(**whole) if whole else None)

    @cached_property
    def digest(self) -> str:
        """Changes with any weight, adapter or setting. Equal for a model that is loaded alike, on any device."""
        if self.whole is None:
            return self.sampled_digest
        tables = self.whole.tensors, self.whole.adapters
        sums = [{name: Checksum(*one).exact or Checksum(*one).rounded for name, one in t.items()} for t in tables]
        known = [self.settings, self.whole.config, sums]
        return hashlib.sha256(json.dumps(known, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def sampled_digest(self) -> str:
        """From a few values of each weight. Stored folders and file names hold it."""
        signs = {name: int(np.sign(max(values, key=abs))) for name, values in self.estimates.items()}
        known = [self.settings, self.samples or signs, sorted((self.adapters or {}).values())]
        return hashlib.sha256(json.dumps(known, sort_keys=True).encode()).hexdigest()[:16]

    def difference(self, other: "ModelIdentity") -> str | None:
        """Why this is not the other model, whatever their dtypes, quantisation and adapters."""
        for name, ours in self.settings.items():
            theirs = other.settings.get(name)
            if isinstance(ours, dict) and isinstance(theirs, dict):  # Transformers adds defaults between releases
                ours, theirs = ({key: one[key] for key in ours.keys() & theirs.keys()} for one in (ours, theirs))
            if ours != theirs:
                return f"its {name} is {ours}, not {theirs}"
        if self.whole is not None and other.whole is not None:
            agree = self._estimates_agree(other, self.whole.requantised(other.whole))
            return self.whole.difference(other.whole) or (None if agree else "its weights differ")
        same = self._samples_agree(other) if self._sampled_in_both(other) else self._digests_agree(other)
        return None if same and self._experts_agree(other) else "its weights differ"

    def comparable(self, other: "ModelIdentity") -> bool:
        """Whether `difference` can see the weights. With format 1 it cannot see quantised or offloaded ones."""
        return bool(self._sampled_in_both(other) or (self.weights and UNKNOWN not in self.weights + other.weights))

    def adapter_difference(self, other: "ModelIdentity") -> str | None:
        if self.adapters is None or other.adapters is None:
            return None
        if self.whole is not None and other.whole is not None:
            if not differ(self.whole.adapters, other.whole.adapters):
                return None
        elif {*self.adapters.values()} == {*other.adapters.values()}:
            return None
        before, now = (", ".join(map(repr, one)) or "none" for one in (self.adapters, other.adapters))
        return f"the adapter {now} has changed" if before == now else f"its adapter was {before}, and is now {now}"

    def _sampled_in_both(self, other: "ModelIdentity") -> set[str]:
        return {*self.samples, *self.estimates} & {*other.samples, *other.estimates}

    def _samples_agree(self, other: "ModelIdentity") -> bool:
        errors = []
        for name in self._sampled_in_both(other):
            a, b = (np.array(one.samples.get(name) or one.estimates[name]) for one in (self, other))
            if a.shape != b.shape:
                return False
            if name not in self.samples or name not in other.samples:
                errors.append(_error(a, b))
            elif not np.allclose(a, b, *ROUNDING, equal_nan=True):
                return False
        return not errors or bool(np.median(errors) <= QUANTISED)

    def _estimates_agree(self, other: "ModelIdentity", bits: Mapping[str, float]) -> bool:
        """Whether these modules' weights are as close as their bits allow."""
        errors = []
        for name in bits.keys() & self._sampled_in_both(other):
            a, b = (np.array(one.samples.get(name) or one.estimates[name]) for one in (self, other))
            allowed = next((error for least, error in QUANTISED_TO.items() if bits[name] >= least), QUANTISED)
            errors.append(_error(a, b) / allowed if a.shape == b.shape else np.inf)
        return not errors or bool(np.median(errors) <= 1 and max(errors) <= OUTLIER)

    def _experts_agree(self, other: "ModelIdentity") -> bool:
        """Without checksums, only `weights` has seen the experts. It tells where both models round alike."""
        both = self, other
        alike = len({(len(one.weights), one.dtype == "float16") for one in both}) == 1
        if not alike or any(one.estimates or one.adapters or UNKNOWN in one.weights for one in both):
            return True
        ours, theirs = (sorted(one.weights[i : i + 4] for i in range(0, len(one.weights), 4)) for one in both)
        return ours == theirs

    def _digests_agree(self, other: "ModelIdentity") -> bool:
        pairs = [(self.weights[i : i + 4], other.weights[i : i + 4]) for i in range(0, len(self.weights), 4)]
        wrong = sum(a != b and UNKNOWN not in (a, b) for a, b in pairs)
        # float16 rounds the tiniest weights, of which about one digest in ten has one.
        allowed = len(pairs) // 4 if (self.dtype == "float16") != (other.dtype == "float16") else 0
        return len(self.weights) == len(other.weights) and wrong <= allowed


def _error(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.linalg.norm(a - b) / np.max([np.linalg.norm(a), np.linalg.norm(b), 1e-30]))

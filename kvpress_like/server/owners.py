"""Whose contexts a request sees: those of its API key."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from .errors import logger
from .folder import KEYS, Folder


@dataclass(frozen=True)
class Owner:
    id: str = ""
    """Stands for the key in the folder. With no key it is empty."""
    inherits: bool = True
    """Whether it has the contexts in the folder that belong to no key."""

    @property
    def homes(self) -> list[str]:
        """What the paths of its named contexts begin with. New ones go to the first."""
        return [f"{KEYS}/{self.id}/"] * bool(self.id) + [""] * self.inherits


def owners_of(keys: Sequence[str], folder: Folder | None) -> dict[str, Owner]:
    """By their keys. A server with no key has one owner, under the empty key."""
    if not keys:
        return {"": Owner()}
    if folder is None:
        return {key: Owner(str(number), False) for number, key in enumerate(keys)}
    # A slow hash, since whoever can list the folder could otherwise try many keys against its names.
    ids = {key: hashlib.scrypt(key.encode(), salt=b"kvpress-like", n=2**14, r=8, p=1, dklen=16).hex() for key in keys}
    if (heir := folder.heir(ids[keys[0]])) not in ids.values():
        logger.warning(
            f"The contexts that lie in {folder.path} itself belong to an API key that this server lacks. To hand them "
            f"to its first key, delete {folder.heir_file} and restart it"
        )
    return {key: Owner(one, one == heir) for key, one in ids.items()}

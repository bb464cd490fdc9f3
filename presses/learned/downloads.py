"""Fetching the artefacts that the papers' authors published. Nothing else in this family uses the network."""

import hashlib
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub

from kvpress_like.support.files import replacing

from .artefact import store

TIMEOUT = 30  # seconds


class Unavailable(Exception):
    """There is no published artefact, or it cannot be reached."""


def from_hub(repository: str, *names: str) -> Path:
    """The first of these files of a Hub repository, with the others beside it."""
    try:
        paths = [huggingface_hub.hf_hub_download(repository, name) for name in names]
    except Exception as error:  # the client's errors share no base class
        raise Unavailable(f"the Hub did not give {repository} ({type(error).__name__})") from error
    return Path(paths[0])


def from_url(url: str) -> Path:
    """The file at this address, downloaded once. Files of one remote folder lie in one local folder."""
    name = Path(urlsplit(url).path).name
    path = store() / "downloads" / hashlib.sha256(url.replace(name, "").encode()).hexdigest()[:16] / name
    if not path.is_file():
        try:  # the Hub's client honours HF_HUB_OFFLINE and proxies, and sends no token unless it is given one
            response = huggingface_hub.get_session().get(url, timeout=TIMEOUT, follow_redirects=True)
            response.raise_for_status()
        except Exception as error:
            raise Unavailable(f"{url} could not be downloaded ({type(error).__name__})") from error
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_bytes(response.content)
    return path


def booksum(count: int) -> list[str]:
    """The chapters that kvpress scores DuoAttention's heads on."""
    try:
        import datasets

        chapters = datasets.load_dataset("kmfoda/booksum", split="train").to_pandas()["chapter"]
    except ImportError as error:
        raise Unavailable("scoring on the fly reads BookSum, which needs `pip install datasets`") from error
    except Exception as error:
        raise Unavailable(f"the Hub did not give the dataset kmfoda/booksum ({type(error).__name__})") from error
    return chapters.sample(count, random_state=42).tolist()

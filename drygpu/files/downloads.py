"""Add the models that a run has downloaded to the real caches, so that they download only once.

A cache is diverted like any other folder, so a run cannot replace or delete anything there. The
functions that download note what they fetched, and afterwards those files are moved over, unless
the cache has them already. The cache of `datasets` is left out: scripts store model outputs there.
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from drygpu.files.diversion import Diversion, current, switched_off
from drygpu.files.view import copies_of, is_within, size_and_date
from drygpu.patches import GUARDS

_LOG = "downloads.jsonl"


def caches() -> list[str]:
    """The folders of Hugging Face's hub and of torch's, as the environment sets them."""
    cache = Path(os.getenv("XDG_CACHE_HOME") or "~/.cache")
    hugging_face = Path(os.getenv("HF_HOME") or cache / "huggingface")
    folders = [
        os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE") or hugging_face / "hub",
        Path(os.getenv("TORCH_HOME") or cache / "torch") / "hub",
    ]
    return [os.path.realpath(os.path.expanduser(folder)) for folder in folders]


@GUARDS.replaces("huggingface_hub.file_download", "hf_hub_download", when=current)
def _download_from_the_hub(diversion: Diversion, original: Any, *args: Any, **kwargs: Any) -> Any:
    path = original(*args, **kwargs)
    if isinstance(path, str):  # and not the result of a dry run
        _note(diversion, path)
        # The cache finds a file through the name of its branch, which is kept beside the snapshots.
        for folder in Path(path).parents:
            if folder.name == "snapshots":
                _note(diversion, folder.with_name("refs"))
    return path


@GUARDS.replaces("torch.hub", "download_url_to_file", when=current)
def _download_a_url(
    diversion: Diversion, original: Any, url: str, dst: Any, *args: Any, **kwargs: Any
) -> None:
    original(url, dst, *args, **kwargs)
    _note(diversion, os.path.expanduser(dst))


@GUARDS.replaces("torch.hub", "_get_cache_or_reload", when=current)
def _download_a_repository(diversion: Diversion, original: Any, *args: Any, **kwargs: Any) -> str:
    folder = original(*args, **kwargs)
    _note(diversion, folder)
    return folder


def _note(diversion: Diversion, downloaded: Any) -> None:
    """Log the files at a path, with their sizes and dates, by which we will know them again."""
    folders = caches()
    entries = [
        json.dumps([path, *size_and_date(path)]) + "\n"
        for path in _files_at(os.path.abspath(downloaded))
        if any(is_within(path, cache) for cache in folders)
    ]
    if entries:
        with switched_off():
            os.makedirs(diversion.limits.folder, mode=0o700, exist_ok=True)
            with open(Path(diversion.limits.folder, _LOG), "a", encoding="utf-8") as log:
                log.write("".join(entries))


def _files_at(path: str) -> Iterator[str]:
    """Each file at or under `path`. A link comes after what it points to."""
    path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    if os.path.islink(path) and os.path.isfile(path):
        yield from _files_at(os.path.join(os.path.dirname(path), os.readlink(path)))
        yield path
    elif os.path.isdir(path) and not os.path.islink(path):
        for name in os.listdir(path):
            yield from _files_at(os.path.join(path, name))
    elif os.path.isfile(path):
        yield path


def add_to_the_caches(folder: str) -> None:
    """Move what the run in `folder` downloaded, and then left as it was, to the real caches."""
    log = Path(folder, _LOG)
    if not log.exists():
        return
    for line in log.read_text(encoding="utf-8").splitlines():
        with suppress(OSError, ValueError):  # the worst outcome is that it downloads again
            path, size, date = json.loads(line)
            for copy in copies_of(folder, path):
                is_as_downloaded = os.path.lexists(copy) and size_and_date(copy) == (size, date)
                if is_as_downloaded and not os.path.lexists(path):
                    _add(copy, path)
    log.unlink()


def _add(copy: str, path: str) -> None:
    """Move a file so that it appears whole, even from another disk."""
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    if os.path.islink(copy) and not os.path.exists(os.path.join(folder, os.readlink(copy))):
        return
    partial = f"{path}.{uuid.uuid4().hex[:8]}.partial"
    try:
        shutil.move(copy, partial)
        os.rename(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)

"""Write files to a reader's folder, and bring ours up to date without losing any of their work.

A file is ours if its cells are ones that we wrote, whether or not they have been run. The folder's
`.lecture/written.txt` lists their fingerprints. `released.txt` has those of the release before it.
"""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import nbformat

from lib.editions._class import CLASS, start_clean


def fingerprint(name: Path, content: bytes) -> str:
    """Of a notebook's text alone. In the class, a prediction is there to be typed over."""
    skipped = "prediction" if _is_a_class(name) else None
    with suppress(ValueError, KeyError, TypeError):  # if it is not a notebook
        cells = json.loads(content)["cells"]
        kept = [each for each in cells if skipped not in each["metadata"].get("tags", [])]
        texts = [(each["cell_type"], "".join(each["source"]).strip()) for each in kept]
        content = json.dumps([each for each in texts if each[1]]).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def _is_a_class(name: Path) -> bool:
    return name.name.partition(".")[0] == CLASS.stem


class Folder:
    def __init__(self, path: Path) -> None:
        self._path, self._own = path, path / ".lecture"
        self._own.mkdir(parents=True, exist_ok=True)
        self._list = self._own / "written.txt"
        self._list.touch()
        lines = [each.partition(" ") for each in self._list.read_text("utf-8").splitlines()]
        self._latest = {name: mark for mark, _, name in lines}
        released = Path(__file__).with_name("released.txt").read_text("utf-8").split()
        self._ours = {*released, *(mark for mark, _, _ in lines)}

    def deliver(self, name: Path, content: bytes) -> str:
        """It returns what it did, in words."""
        mark = fingerprint(name, content)
        is_new = self._latest.get(name.as_posix()) != mark
        if not (done := self._write_if_ours(name, content)):
            done = self._beside(name, content) if is_new else self._keep(name, content)
        if is_new:  # only now, so that a command that was killed delivers it again
            with self._list.open("a", encoding="utf-8") as file:
                file.write(f"{mark} {name.as_posix()}\n")
        return done

    def _write_if_ours(self, name: Path, content: bytes) -> str:
        """It returns "" for a file with the reader's work in it."""
        target = self._path / name
        if not os.path.lexists(target):
            return "wrote" * self._swap(name, None, content)
        if (old := target.read_bytes()) == content:
            return "unchanged"
        if (mark := fingerprint(name, old)) == fingerprint(name, content):
            return "reset" * self._swap(name, old, content) if _is_a_class(name) else "unchanged"
        return "updated" if mark in self._ours and self._swap(name, old, content) else ""

    def _keep(self, name: Path, content: bytes) -> str:
        if name != CLASS:
            return "kept yours"
        old = (self._path / name).read_bytes()
        try:
            theirs, ours = (nbformat.reads(each.decode("utf-8-sig"), 4) for each in (old, content))
        except ValueError:
            return self._beside(name, content)
        start_clean(theirs, ours)
        cleaned = f"{nbformat.writes(theirs)}\n".encode()
        is_reset = cleaned != old and self._swap(name, old, cleaned)
        return "kept your edits, and reset the predictions" if is_reset else "kept yours"

    def _beside(self, name: Path, content: bytes) -> str:
        others = (name.with_suffix(f".new{n if n > 1 else ''}{name.suffix}") for n in count(1))
        other = next(each for each in others if self._write_if_ours(each, content))
        return f"kept yours, and put the new version beside it, as {other.name}"

    def _swap(self, name: Path, old: bytes | None, content: bytes) -> bool:
        """Each step is atomic. It changes nothing if JupyterLab has just saved over `old`."""
        target = self._path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._own) as scratch:
            with (new := Path(scratch, "new")).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if old is not None:
                digest = hashlib.sha256(old).hexdigest()[:8]
                (self._own / "replaced").mkdir(exist_ok=True)
                (self._own / "replaced" / f"{name.stem}-{digest}{name.suffix}").write_bytes(old)
            if (target.read_bytes() if os.path.lexists(target) else None) != old:
                return False
            os.replace(new, target)
        return True

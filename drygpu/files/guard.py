"""Switch the protection on: for a `with` block and its threads, or for a whole process."""

import errno
import os
import sqlite3
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from drygpu.files import (  # noqa: F401  (for their stand-ins)
    audit,
    changes,
    diversion,
    downloads,
    native,
    network,
    older,
    python,
    workers,
)
from drygpu.files.diversion import Diversion, Limits
from drygpu.patches import GUARDS


def protect_this_process(protection: Diversion) -> None:
    """Guard every thread, until the process ends."""
    audit.listen()
    GUARDS.__enter__()
    diversion.set_for_the_process(protection)


def for_a_block(allows_network: bool = False) -> Diversion:
    """A new diversion. Its folder is made only when something is written."""
    folder = os.path.join(os.path.realpath(tempfile.gettempdir()), f"drygpu-{uuid.uuid4().hex}")
    return Diversion(Limits(folder, allows_network=allows_network))


@contextmanager
def protecting_this_thread(protection: Diversion) -> Iterator[None]:
    """Guard the block, and at its end say where its writes are. It can be entered again."""
    view = protection.view
    audit.listen()
    files_before = set(changes.written_in(view.folder))
    moves_before = view.count_moves()
    protection.mark_ended(False)
    try:
        with older.protected(view), GUARDS, diversion.in_this_thread(protection):
            yield
    except (OSError, RuntimeError, sqlite3.OperationalError) as error:
        _explain(error, view.folder)
        raise
    finally:
        protection.mark_ended(True)
        view.leave_the_copies()
        downloads.add_to_the_caches(view.folder)
        written = [file for file in changes.written_in(view.folder) if file not in files_before]
        if written:
            print(
                f"A simulated block changes no real file. It wrote {changes.names_of(written)}, "
                f"which you can find under {view.copies}.",
                file=sys.stderr,
            )
        elif view.count_moves() > moves_before:
            print("A simulated block changes no real file, so none was removed.", file=sys.stderr)


def _explain(error: Exception, folder: str) -> None:
    """Add a note to an error that the protection has caused, and that would not say so itself."""
    if getattr(error, "sqlite_errorname", "") == "SQLITE_READONLY":
        error.add_note(older.ADVICE)
    may_lack_room = getattr(error, "errno", None) in (None, errno.ENOSPC)  # torch.save's has none
    if may_lack_room and os.path.isdir(folder) and (sentence := changes.lack_of_room(folder)):
        error.add_note(sentence)

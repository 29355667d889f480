"""Keep this process, and those that it starts, from changing anything real."""

import os
import sys
import tempfile

from drygpu.files import connector, guard, linux
from drygpu.files.diversion import Diversion, Limits
from drygpu.files.view import View
from drygpu.script.job import LANDLOCK, OVERLAY, PYTHON_ALONE, Job


def confine(job: Job) -> Diversion:
    """Ask the operating system for what it can do, and return what is left for our stand-ins.

    It raises OSError if the job's protection is not available.
    """
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    scratch = os.path.join(job.folder, "tmp")
    os.mkdir(scratch)
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    # The script, and any CUDA extension or program that it starts, must find no real GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

    view = View(job.folder)
    diverts_files = True
    if job.protection == OVERLAY:
        is_beyond_the_overlays = linux.overlay(job.folder)
        if is_beyond_the_overlays:
            view = View(job.folder, diverts=is_beyond_the_overlays)
        else:
            diverts_files = False
    elif job.protection == LANDLOCK:
        linux.landlock(job.folder)

    is_confined = job.protection != PYTHON_ALONE
    address = ""
    if is_confined:
        linux.adopt_orphans()
    if is_confined and not job.allows_network and linux.can_forbid_connections():
        address = connector.start()
        linux.forbid_connections()
        os.environ["HF_HUB_DISABLE_XET"] = "1"  # the hub's faster downloader connects natively
    limits = Limits(
        folder=job.folder,
        diverts_files=diverts_files,
        allows_programs=is_confined,
        allows_network=job.allows_network,
        connector=address,
    )
    return Diversion(limits, view)


def protect_a_worker(limits: Limits) -> None:
    guard.protect_this_process(Diversion(limits))

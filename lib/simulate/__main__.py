"""Run a training script on a simulated card, and say whether it fits."""

import argparse
import atexit
import gc
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from lib import datasheet
from lib.simulate._largest import largest

_STATUS = {"fits": 0, "close": 1, "does not fit": 1, "cannot tell": 2}


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m lib.simulate",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [its arguments]",
        description=__doc__,
        epilog="The exit status is 0 if it fits, 1 if it is close or does not fit, and 2 if we "
        "cannot tell. Nothing is saved from the card. The script's other effects are real.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--card", default="H100", help="such as H100 (the default), A100-80GB, T4 or 4090")
    add("--cards", type=int, metavar="N", help="run as rank 0 of N, as torchrun would")
    add("--steps", type=int, default=3, metavar="N", help="optimizer steps to run (default 3)")
    add("--json", type=Path, metavar="FILE", help="write the figures there too")
    search = "find the largest number that fits, in place of {} in the script's arguments"
    add("--largest", type=int, nargs=2, metavar=("LOW", "HIGH"), help=search)
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    options.program = ["-m", *options.module, *options.script] if options.module else options.script
    try:
        options.card = datasheet.find(options.card)
    except LookupError as error:
        parser.error(str(error).partition(" Supply")[0])
    if not options.card.capability:
        parser.error(f"only NVIDIA's cards can be simulated, and {options.card.name} is not one")
    if not options.program:
        parser.error("name a script to run")
    if not (options.module or os.path.exists(options.script[0])):
        parser.error(f"there is no file {options.script[0]}")
    if options.cards is not None and not 1 <= options.cards <= datasheet.MOST_CARDS:
        parser.error(f"--cards must be from 1 to {datasheet.MOST_CARDS:,}")
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.largest and not 1 <= options.largest[0] <= options.largest[1]:
        parser.error("--largest needs 1 <= LOW <= HIGH")
    if options.largest and not any("{}" in each for each in options.program):
        parser.error("--largest needs {} in the script's arguments, as in --batch_size={}")
    if options.json:
        options.json = options.json.expanduser().absolute()  # the script may change the folder
        if options.json.is_dir() or not os.access(options.json.parent, os.W_OK):
            parser.error(f"cannot write {options.json}")
    return options


def _main(arguments: Sequence[str]) -> int:
    options = _parse(arguments)
    job = options.card, options.cards, options.steps, options.program
    if options.largest:
        figures = largest(*job, *options.largest)
    else:
        from lib.simulate._script import run  # only now, since torch takes seconds to load

        gc.freeze()  # or each collection would look through all of torch again
        answer = run(*job, atexit._run_exitfuncs)
        print(f"\n{answer}")
        figures = answer.figures()
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2) + "\n", encoding="utf-8")
    return _STATUS[figures["verdict"]]


if __name__ == "__main__":
    try:
        status = _main(sys.argv[1:])
    except Exception as error:  # Python's own status, 1, would mean "does not fit"
        sys.excepthook(type(error), error, error.__traceback__)
        status = _STATUS["cannot tell"]
    except KeyboardInterrupt:
        status = 130
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(status)  # the script was stopped half-way, and its threads would wait for ever

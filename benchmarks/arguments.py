"""Argument types that the benchmarks' command lines share."""

import argparse
import os
import shutil


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def program(text: str) -> str:
    if (path := shutil.which(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a program")
    # Not resolved: following a virtual environment's link would leave that environment.
    return os.path.abspath(path)

"""Runs a user's Python file, for the passes and converters that it registers."""

import os
import runpy
import sys
import traceback

from rabbet_lowering.errors import OptionError


def load_plugin(path: str) -> None:
    if not path.endswith(".py"):
        raise OptionError(
            f"{path} is not a .py file: a plugin is Python that registers passes or converters"
        )
    # For its own modules, which a converter may import only once it is called.
    if (folder := os.path.dirname(os.path.realpath(path))) not in sys.path:
        sys.path.append(folder)
    try:
        runpy.run_path(path)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == path]
        place = path + "".join(lines[-1:])
        raise OptionError(f"{place}: the plugin failed: {type(error).__name__}: {error}") from None

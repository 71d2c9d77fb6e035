"""Compiles every module below one folder into the same places below another."""

import contextlib
import importlib.util
import os
import py_compile
import sys
import warnings

packages, layer = sys.argv[1:]
warnings.simplefilter("ignore")
os.umask(0o022)
for folder, subfolders, names in os.walk(packages):
    # Packages' own tests are a third of their modules, and no job imports them.
    subfolders[:] = [name for name in subfolders if name != "tests"]
    for source in (os.path.join(folder, name) for name in names if name.endswith(".py")):
        target = os.path.join(layer, os.path.relpath(importlib.util.cache_from_source(source), packages))
        # Templates, and modules for other versions of Python.
        with contextlib.suppress(py_compile.PyCompileError, OSError):
            py_compile.compile(source, target, doraise=True)

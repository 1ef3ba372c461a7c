"""With --cov, every child process of the tests imports this first.

It pauses the count while a library loads, which would otherwise make each start take nearly twice as long.
"""

import builtins
import sys


def import_uncounted(name, globals=None, locals=None, fromlist=(), level=0, usual=builtins.__import__):
    if level or name in sys.modules or name.startswith("vsgl") or not (tracer := sys.gettrace()):
        return usual(name, globals, locals, fromlist, level)
    sys.settrace(None)
    try:
        return usual(name, globals, locals, fromlist, level)
    finally:
        sys.settrace(tracer)


builtins.__import__ = import_uncounted

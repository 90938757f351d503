"""Removes three costs of Triton's interpreter that do not affect its results.

It patches the whole language again at every call of a helper, computes integer overflow checks
that it never reads, and builds the same types for every value. Together they are most of these
tests' time.
"""

import dataclasses

from triton.language import core
from triton.runtime import interpreter


def remember_attributes(monkeypatch, kind, key_of):
    """Objects of `kind` whose arguments have one key get the attributes of the first."""
    initialise, known = kind.__init__, {}

    def initialise_once(self, *arguments):
        key, own = key_of(*arguments)
        if key not in known:
            initialise(self, *arguments)
            known[key] = dict(vars(self))
        vars(self).update(known[key], **own)

    monkeypatch.setattr(kind, "__init__", initialise_once)


def speed_up(monkeypatch):
    patched_for = set()  # the modules whose view of the language is patched, in this launch
    run_grid = interpreter.GridExecutor.__call__

    def launch(self, *arguments, **constants):
        patched_for.clear()
        return run_grid(self, *arguments, **constants)

    def call_helper(self, *arguments, **constants):
        if self.fn.__module__ not in patched_for:
            interpreter._patch_lang(self.fn)
            patched_for.add(self.fn.__module__)
        return self.rewrite()(*arguments, **constants)

    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    monkeypatch.setattr(builder, "options", options)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_helper)
    remember_attributes(
        monkeypatch,
        core.block_type,
        lambda element, shape: ((element.name, *map(int, shape)), {"element_ty": element}),
    )
    remember_attributes(
        monkeypatch,
        core.tensor,
        lambda handle, type: (type.name, {"handle": handle, "type": type, "dtype": type.scalar}),
    )

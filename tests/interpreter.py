"""Removes two costs of Triton's interpreter that do not affect its results.

It patches the whole language again at every call of a helper, and computes integer overflow
checks that it never reads. Together they are most of these tests' time.
"""

import dataclasses

from triton.runtime import interpreter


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

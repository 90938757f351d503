"""Lines that change in place, in a notebook. They need no widgets, and are saved with it."""

import sys
from html import escape

_shown: set[str] = set()


def in_notebook() -> bool:
    """Whether this is the kernel of Jupyter, Colab or an editor, and not a terminal's IPython."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def show_line(key: str, share: float, text: str) -> None:
    """A bar that is `share` full and a text, in place of the earlier ones with this key."""
    bar = f'<progress value="{share:.3f}" style="vertical-align: middle"></progress>'
    forms = {"text/plain": text, "text/html": f'<pre style="margin: 0">{bar} {escape(text)}</pre>'}
    display = sys.modules["IPython"].display.display
    display(forms, raw=True, display_id=key, update=key in _shown)
    _shown.add(key)

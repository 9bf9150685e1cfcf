"""A griffe extension that shows a docstring's `Example:` section as Python code."""

import textwrap

import griffe


class Examples(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring is None:
            return
        text, found, code = obj.docstring.value.partition("\n\nExample:\n")
        if found:
            obj.docstring.value = f"{text}\n\n```python\n{textwrap.dedent(code)}\n```"

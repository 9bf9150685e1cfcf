"""griffe extensions, which prepare the source's docstrings for the API reference."""

import textwrap

import griffe


class Examples(griffe.Extension):
    """Show an `Example:` section as Python code."""

    def on_instance(self, *, obj, **_):
        if obj.docstring is None:
            return
        text, found, code = obj.docstring.value.partition("\n\nExample:\n")
        if found:
            obj.docstring.value = f"{text}\n\n```python\n{textwrap.dedent(code)}\n```"


class LazyAttributes(griffe.Extension):
    """Show a method under `@lazy` as the attribute that it is."""

    def on_function_instance(self, *, func, **_):
        if any(decorator.callable_path == "rlstash.threads.lazy" for decorator in func.decorators):
            attribute = griffe.Attribute(func.name, lineno=func.lineno, docstring=func.docstring)
            attribute.labels.add("property")
            func.parent.set_member(func.name, attribute)

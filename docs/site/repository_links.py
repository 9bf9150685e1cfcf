"""An MkDocs hook that makes a page of each file or folder outside docs/ that the manual links to.

So one link works both in the repository and on the site, and MkDocs checks it, with its anchor, as it does any other.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
IN_NAVIGATION = ["CHANGELOG.md", "CONTRIBUTING.md"]
CODE_OR_LINK = re.compile(r"```.*?```|`[^`]*`|\]\((?![a-z]+:|/)(?P<target>[^)#\s]+)", re.DOTALL)
LANGUAGES = {".py": "python", ".sh": "bash", ".toml": "toml", ".yml": "yaml"}


def on_files(files, config):
    waiting = [f"docs/{file.src_uri}" for file in files.documentation_pages()] + IN_NAVIGATION
    done = set()
    while waiting:
        path = waiting.pop()
        if path in done:
            continue
        done.add(path)
        text, linked = with_site_links(markdown_of(path), path)
        waiting += linked
        if original := files.get_file_from_path(page_of(path)):
            original.content_string = text
        else:
            files.append(File.generated(config, page_of(path), content=text))
    return files


def page_of(path):
    """Return the name on the site of a path in the repository."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    visible = re.sub(r"(^|/)\.", r"\1dot-", path)  # MkDocs and many servers hide names that start with a dot
    return f"repository/{visible.removesuffix('.md')}.md"


def markdown_of(path):
    file = ROOT / path
    if file.suffix == ".md":
        return file.read_text(encoding="utf-8")
    heading = f"---\nsearch: {{exclude: true}}\n---\n# `{path}`\n\n"
    if file.is_dir():
        names = sorted(each.name for each in file.iterdir() if each.is_file())
        return heading + "".join(f"- [`{name}`]({file.name}/{name})\n" for name in names)
    return f"{heading}``````{LANGUAGES.get(file.suffix, 'text')}\n{file.read_text(encoding='utf-8')}\n``````\n"


def with_site_links(text, path):
    """Return the page's text with its links as the site needs them, and the paths outside docs/ that it links to."""
    linked = []
    if (ROOT / path).is_file() and not path.endswith(".md"):
        return text, linked

    def rewrite(match):
        if match["target"] is None:  # GitHub's tables need a pipe in code escaped, and MkDocs would show the backslash
            return match[0] if match[0].startswith("```") else match[0].replace("\\|", "|")
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), match["target"]))
        if target.startswith("..") or not (ROOT / target).exists():
            return match[0]  # MkDocs reports it
        if not target.startswith("docs/"):
            linked.append(target)
        return "](" + posixpath.relpath(page_of(target), posixpath.dirname(page_of(path)) or ".")

    return CODE_OR_LINK.sub(rewrite, text), linked

"""Shows results in a notebook.

A notebook runs the HTML that it is given with the user's rights, and a script there can run code
in the user's kernel. So no markup of a guest's is passed on. Text is escaped, pictures become
`img` elements, which run no scripts, and HTML is written anew from a short list of tags.
"""

import re
from binascii import b2a_base64
from collections.abc import Mapping
from html import escape
from html.parser import HTMLParser

PICTURE_TYPES = {
    "png": "image/png",
    "jpg": "image/jpeg",
    "jpeg": "image/jpeg",
    "gif": "image/gif",
    "svg": "image/svg+xml",
}
TABLE_TAGS = {"table", "caption", "thead", "tbody", "tfoot", "tr", "th", "td"}
BLOCK_TAGS = {"p", "pre", "blockquote", "ul", "ol", "li", "h1", "h2", "h3", "h4", "h5", "h6"}
INLINE_TAGS = {"b", "strong", "i", "em", "code", "small", "sub", "sup"}
KEPT_TAGS = TABLE_TAGS | BLOCK_TAGS | INLINE_TAGS
HIDDEN_TAGS = {"script", "style", "title"}
MAX_DEPTH = 32
COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
# Without these classes, MathJax would read text between dollar signs as TeX, which can make links.
NO_MATH = 'class="tex2jax_ignore mathjax_ignore"'


def text(content: str) -> str:
    return f"<pre {NO_MATH}>{escape(COLOUR_CODE.sub('', content))}</pre>" if content else ""


def picture(media_type: str, base64: str) -> str:
    return f'<div><img src="data:{media_type};base64,{escape(base64)}"></div>'


def picture_file(path: str, content: bytes) -> str:
    """Empty unless the file is named as a picture."""
    media_type = PICTURE_TYPES.get(path.rpartition(".")[2].lower())
    return picture(media_type, b2a_base64(content, newline=False).decode()) if media_type else ""


def forms(value: Mapping[str, str]) -> str:
    """The richest form of a value that is safe to show."""
    for media_type in ("image/png", "image/jpeg", "image/gif"):
        if media_type in value:
            return picture(media_type, value[media_type])
    if "image/svg+xml" in value:
        return picture_file(".svg", value["image/svg+xml"].encode())
    return rewrite(value.get("text/html", "")) or text(value.get("text/plain", ""))


def rewrite(markup: str) -> str:
    """The text and tables of `markup`. It is empty if there is no text."""
    rewriter = Rewriter()
    try:
        rewriter.feed(markup)
        rewriter.close()
    except (AssertionError, ValueError):
        # HTMLParser raises these on some broken declarations and character references.
        return ""
    return f"<div {NO_MATH}>{''.join(rewriter.parts)}</div>" if rewriter.has_text else ""


class Rewriter(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.has_text = False
        self._open_tags: list[str] = []
        self._is_hidden = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in HIDDEN_TAGS:
            self._is_hidden = True
        elif tag in ("br", "hr"):
            self.parts.append(f"<{tag}>")
        elif tag in KEPT_TAGS and len(self._open_tags) < MAX_DEPTH:
            spans = [
                f' {name}="{value}"'
                for name, value in attrs
                if name in ("colspan", "rowspan") and re.fullmatch("[0-9]{1,4}", value or "")
            ]
            self.parts.append(f"<{tag}{''.join(spans)}>")
            self._open_tags.append(tag)

    def handle_endtag(self, tag: str) -> None:
        if tag in HIDDEN_TAGS:
            self._is_hidden = False
        elif tag in self._open_tags:
            while self._close_tag() != tag:
                pass

    def handle_data(self, data: str) -> None:
        if not self._is_hidden:
            self.parts.append(escape(data))
            self.has_text |= bool(data.strip())

    def close(self) -> None:
        super().close()
        while self._open_tags:
            self._close_tag()

    def _close_tag(self) -> str:
        tag = self._open_tags.pop()
        self.parts.append(f"</{tag}>")
        return tag

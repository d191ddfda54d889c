"""Reads a crate's source, and finds which of its modules import which."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import tree_sitter_rust
from tree_sitter import Language, Node, Parser

# A path such as `crate::vm::Vm`, split at its `::`. A module's own leaves out `crate`.
RustPath = tuple[str, ...]

PARSER = Parser(Language(tree_sitter_rust.language()))
SCOPED_PATHS = ("scoped_identifier", "scoped_type_identifier")


@dataclass
class Module:
    """A module that has a file. What its inline modules hold counts as its own."""

    file: Path
    items: set[str] = field(default_factory=set)
    # What each `use` brings into scope, by its local name.
    aliases: dict[str, RustPath] = field(default_factory=dict)
    globs: list[RustPath] = field(default_factory=list)
    # Each path that its code names, with the line. A re-export alone is not one.
    references: list[tuple[RustPath, int]] = field(default_factory=list)


def text(node: Node) -> str:
    return (node.text or b"").decode()


def split_path(node: Node) -> RustPath:
    return tuple(part.strip() for part in text(node).split("::"))


def is_test_only(item: Node) -> bool:
    attribute = item.prev_named_sibling
    while attribute and attribute.type in ("attribute_item", "line_comment"):
        if text(attribute) == "#[cfg(test)]":
            return True
        attribute = attribute.prev_named_sibling
    return False


def expand_use(node: Node, prefix: RustPath = ()) -> Iterator[tuple[str, RustPath]]:
    """Yields the local name, or `*`, and the path of each import in a `use` tree."""
    children = node.named_children
    match node.type:
        case "use_list":
            for child in children:
                yield from expand_use(child, prefix)
        case "scoped_use_list":
            yield from expand_use(children[-1], prefix + split_path(children[0]))
        case "use_as_clause":
            for _, path in expand_use(children[0], prefix):
                yield text(children[1]), path
        case "use_wildcard":
            yield "*", prefix + split_path(node)[:-1]
        case "self":
            yield prefix[-1], prefix
        case _:
            yield split_path(node)[-1], prefix + split_path(node)


def paths_in_macro(tokens: Node) -> Iterator[RustPath]:
    """A macro's arguments are not parsed, so this joins the tokens on either side of each `::`."""
    path: RustPath = ()
    previous = ""
    for token in tokens.children:
        if token.type in ("identifier", "crate", "self", "super"):
            path = (*path, text(token)) if previous == "::" else (text(token),)
        elif token.type != "::":
            if len(path) > 1:
                yield path
            path = ()
        previous = token.type


class Crate:
    """The modules of one library or binary, without its tests."""

    def __init__(self, root_file: Path) -> None:
        self.modules: dict[RustPath, Module] = {}
        self.load((), root_file)

    def load(self, name: RustPath, file: Path) -> None:
        self.modules[name] = Module(file)
        self.read(name, PARSER.parse(file.read_bytes()).root_node, set(), is_inline=False)

    def load_child(self, parent: RustPath, child: str) -> None:
        file = self.modules[parent].file
        folder = file.with_suffix("") if parent and file.name != "mod.rs" else file.parent
        flat = folder / f"{child}.rs"
        self.load((*parent, child), flat if flat.exists() else folder / child / "mod.rs")

    def read(self, name: RustPath, parent: Node, used: set[str], is_inline: bool) -> None:
        module = self.modules[name]

        def refer(path: RustPath, node: Node) -> None:
            if is_inline and path[0] == "super":
                path = ("self", *path[1:])
            module.references.append((path, node.start_point.row + 1))

        re_exports = []
        for node in parent.named_children:
            if is_test_only(node):
                continue
            item = node.child_by_field_name("name")
            if node.type == "mod_item" and item and not node.child_by_field_name("body"):
                self.load_child(name, text(item))
            elif node.type == "use_declaration":
                for local, path in expand_use(node.named_children[-1]):
                    if local == "*":
                        module.globs.append(path)
                    elif parent.type == "source_file":
                        module.aliases[local] = path
                    if node.named_children[0].type == "visibility_modifier":
                        re_exports.append((local, path, node))
                    else:
                        refer(path, node)
            elif node.type in SCOPED_PATHS and "<" not in text(node):
                used.add(split_path(node)[0])
                refer(split_path(node), node)
            elif node.type in ("identifier", "type_identifier"):
                used.add(text(node))
            else:
                if item and parent.type == "source_file":
                    module.items.add(text(item))
                if node.type == "token_tree":
                    for path in paths_in_macro(node):
                        refer(path, node)
                self.read(name, node, used, is_inline or node.type == "mod_item")
        for local, path, node in re_exports:
            if local in used:
                refer(path, node)

    def resolve(self, start: RustPath, path: RustPath) -> RustPath | None:
        """The module that defines what `path` names in `start`. `None` if another crate does."""
        if not path:
            return start
        first, rest = path[0], path[1:]
        module = self.modules[start]
        if first in ("crate", "self", "super"):
            return self.resolve({"crate": (), "self": start, "super": start[:-1]}[first], rest)
        if (*start, first) in self.modules and (rest or first not in module.aliases):
            return self.resolve((*start, first), rest)
        if first in module.items:
            return start
        if first in module.aliases and module.aliases[first][0] != first:
            return self.resolve(start, module.aliases[first] + rest)
        for glob in module.globs:
            source = self.resolve(start, glob) if glob[0] != first else None
            if source is not None and first in self.modules[source].items:
                return source
        return None

    def imports(self) -> dict[tuple[RustPath, RustPath], str]:
        """Each importing and imported module, with the file and line of the first such import."""
        found: dict[tuple[RustPath, RustPath], str] = {}
        for name, module in self.modules.items():
            for path, line in module.references:
                target = self.resolve(name, path)
                # Naming a folder's module imports nothing from that module's own file.
                is_module_name = target is not None and target[-1:] == path[-1:]
                if target is not None and target != name and not is_module_name:
                    found.setdefault((name, target), f"{module.file}:{line}")
        return found

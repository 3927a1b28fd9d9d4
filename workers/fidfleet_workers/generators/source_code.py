"""Finds a generator's source, and the user's modules that it imports, without running any."""

import ast
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path

from fidfleet_storage.digest import sha256
from fidfleet_storage.errors import BadInput

_OURS = {"fidfleet", "fidfleet_workers", "fidfleet_storage"}


@dataclass(frozen=True)
class Source:
    path: Path  # the folder itself, for a package with no __init__.py
    text: bytes

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py" or self.path.suffix != ".py"


@dataclass(frozen=True)
class Code:
    """What a generator's import statements reach."""

    sources: dict[str, Source]  # by module name; installed libraries are left out
    unfound: frozenset[str]  # names that lead nowhere, unless the code changes sys.path first
    computes_names: bool  # whether it also imports by names that only running it would tell

    def hashes(self, outside: Path | None = None) -> dict[str, str]:
        """With `outside`, only of the modules that are not in that folder."""
        return {
            name: sha256(source.text)
            for name, source in sorted(self.sources.items())
            if not (outside and source.path.is_relative_to(outside))
        }


def reachable_code(module: str, root: Path) -> Code:
    """Modules are looked for in folders that the code adds to sys.path, in `root`, and then as
    Python would. There are no sources if `module` itself is not found.
    """
    own_package, folders, computes_names = module.partition(".")[0], [root], False
    found: dict[str, Source] = {}
    pending, tried, unfound = [module], set[str](), set[str]()
    while pending:
        name = pending.pop()
        if name in tried:
            continue
        tried.add(name)
        path = locate(name, folders)
        if path is None:
            unfound.add(name)
        elif name.partition(".")[0] == own_package or not is_library(path):
            found[name] = source = Source(path, path.read_bytes() if path.is_file() else b"")
            tree = _parse(source)
            for first, added in _added_folders(tree):
                folders.insert(0 if first else len(folders), Path(os.path.normpath(root / added)))
            names = list(_imports(tree, name if source.is_package else name.rpartition(".")[0]))
            computes_names |= None in names
            pending += filter(None, [*names, name.rpartition(".")[0]])
    return Code(found if module in found else {}, frozenset(unfound), computes_names)


def is_library(path: Path) -> bool:
    # First, because after each shard this is asked of every module that a generator has imported.
    if not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return True
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(path.is_relative_to(folder) for folder in folders)


def locate(name: str, folders: Sequence[Path]) -> Path | None:
    top, *inner = name.split(".")
    if top in _OURS or top in sys.stdlib_module_names or not top.isidentifier():
        return None
    children = filter(None, (_child(folder, top) for folder in folders))
    path = min(children, key=Path.is_dir, default=None)
    if path is None or path.is_dir():  # a plain folder yields to an installed package
        spec = _installed(top)
        if spec and spec.origin:
            path = Path(spec.origin) if spec.origin.endswith(".py") else None
        elif spec and path is None:
            path = next((Path(folder) for folder in spec.submodule_search_locations or ()), None)
    for part in inner:
        if path is None or (path.is_file() and path.name != "__init__.py"):
            return None
        path = _child(path if path.is_dir() else path.parent, part)
    return path


def _installed(top: str) -> ModuleSpec | None:
    # Not importlib.util.find_spec, which answers from whatever was imported earlier.
    return next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)


def _child(folder: Path, name: str) -> Path | None:
    for path in (folder / name / "__init__.py", folder / f"{name}.py"):
        if path.is_file():
            return path
    return folder / name if (folder / name).is_dir() else None


def _parse(source: Source) -> ast.Module:
    try:
        return ast.parse(source.text, str(source.path))
    except (SyntaxError, ValueError) as error:
        raise BadInput(f"{source.path} is not valid Python: {error}. Mend it.") from error


def _added_folders(tree: ast.Module) -> Iterator[tuple[bool, str]]:
    """The literal folders that are put on sys.path, each with whether it goes first."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(
                func=ast.Attribute(
                    value=ast.Attribute(value=ast.Name(id="sys"), attr="path"),
                    attr="insert" | "append" as method,
                ),
                args=[*_, ast.Constant(value=str(folder))],
            ):
                yield method == "insert", folder


def _imports(tree: ast.Module, package: str) -> Iterator[str | None]:
    """None stands for a name that is computed."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                try:
                    base = importlib.util.resolve_name("." * level + (module or ""), package)
                except ImportError:
                    continue  # it fails in the same way if it is ever run
                yield from (base, *(f"{base}.{alias.name}" for alias in aliases))
            case ast.Call(
                func=ast.Attribute(attr="import_module")
                | ast.Name(id="import_module" | "__import__"),
                args=[name, *_],
            ):
                literal = name.value if isinstance(name, ast.Constant) else None
                yield literal if isinstance(literal, str) and literal[:1] != "." else None

"""Finds a generator's source, and the user's modules that it imports, without running any."""

import ast
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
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


def hashes(sources: dict[str, Source]) -> dict[str, str]:
    return {name: sha256(source.text) for name, source in sorted(sources.items())}


def reachable_sources(module: str, root: Path) -> dict[str, Source]:
    """`module` and all that its import statements reach, apart from installed libraries.

    Modules are looked for in `root` first, and then as Python would. Empty if there is none.
    """
    own_package = module.partition(".")[0]
    found: dict[str, Source] = {}
    pending, tried = [module], set[str]()
    while pending:
        name = pending.pop()
        if name in tried:
            continue
        tried.add(name)
        path = _locate(name, root)
        if path is None or (name.partition(".")[0] != own_package and is_library(path)):
            continue
        found[name] = source = Source(path, path.read_bytes() if path.is_file() else b"")
        pending += [*_imports(name, source), *filter(None, [name.rpartition(".")[0]])]
    return found if module in found else {}


def is_library(path: Path) -> bool:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    in_named_folder = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_named_folder or any(path.is_relative_to(folder) for folder in folders)


def _locate(name: str, root: Path) -> Path | None:
    top, *inner = name.split(".")
    if top in _OURS or top in sys.stdlib_module_names or not top.isidentifier():
        return None
    path = _child(root, top)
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


def _imports(name: str, source: Source) -> Iterator[str]:
    try:
        tree = ast.parse(source.text, str(source.path))
    except (SyntaxError, ValueError) as error:
        raise BadInput(f"{source.path} is not valid Python: {error}. Mend it.") from error
    package = name if source.is_package else name.rpartition(".")[0]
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
                func=ast.Attribute(attr="import_module") | ast.Name(id="import_module"),
                args=[ast.Constant(value=str(literal)), *_],
            ):
                yield literal

"""Finds a generator's source, and the user's modules that it imports, without running any."""

import ast
import glob
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path

from fidfleet_storage.digest import sha256
from fidfleet_storage.errors import BadInput
from fidfleet_workers.generators.libraries import is_library

_FIDFLEET_PACKAGES = {"fidfleet", "fidfleet_workers", "fidfleet_storage"}
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_MAX_MODULES = 5000
_MAX_FOLDERS = 20_000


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
    unresolved: frozenset[str]  # names that lead nowhere, unless the code changes sys.path first
    dynamic_imports: bool  # whether it also imports by names that only running it would tell
    configs: dict[str, Source]  # if so, the configuration files that it names, by that name

    def hashes(self, outside: Path | None = None) -> dict[str, str]:
        """With `outside`, only of the modules that are not in that folder."""
        return {
            name: sha256(source.text)
            for name, source in sorted((self.sources | ({} if outside else self.configs)).items())
            if not (outside and source.path.is_relative_to(outside))
        }


def reachable_code(module: str, root: Path, options: Iterable[object] = ()) -> Code:
    """Modules are looked for in folders that the code adds to sys.path, in `root`, and then as
    Python would. There are no sources if `module` itself is not found.

    Code that imports by computed names could reach any module in those folders, or in a package
    of the user's that it imports. So then all of them count, and so do the configuration files
    that the code or the values of its `options` name.
    """
    own_package, folders, dynamic_imports = module.partition(".")[0], [root], False
    found: dict[str, Source] = {}
    configs: dict[str, Source] = {}
    config_names = {
        glob.escape(each) for each in map(str, options) if each.endswith(_CONFIG_SUFFIXES)
    }
    pending, tried, unresolved = [module], set[str](), set[str]()
    while pending:
        name = pending.pop()
        if name in tried:
            continue
        tried.add(name)
        path = locate(name, folders)
        if path is None:
            unresolved.add(name)
        elif name.partition(".")[0] == own_package or not is_library(path):
            found[name] = source = Source(path, path.read_bytes() if path.is_file() else b"")
            tree = _parse(source)
            for first, added in _added_folders(tree):
                folders.insert(0 if first else len(folders), Path(os.path.normpath(root / added)))
            names = list(_imports(tree, name if source.is_package else name.rpartition(".")[0]))
            dynamic_imports |= None in names
            pending += filter(None, [*names, name.rpartition(".")[0]])
            config_names |= set(_named_configs(tree))
    if module not in found:
        return Code({}, frozenset(unresolved), dynamic_imports, {})
    if dynamic_imports:
        tops = [s.path for name, s in found.items() if "." not in name and s.is_package]
        packages = [path if path.is_dir() else path.parent for path in tops if not is_library(path)]
        for name in _module_names([*((f, "") for f in folders), *((p, p.name) for p in packages)]):
            path = None if name in found else locate(name, folders)
            if path and path.is_file() and not is_library(path):
                found[name] = Source(path, path.read_bytes())
        matches = (name for each in config_names for name in glob.glob(each, root_dir=root))
        paths = {name: root / name for name in matches if os.path.isfile(root / name)}
        configs = {name: Source(path, path.read_bytes()) for name, path in paths.items()}
    return Code(found, frozenset(unresolved), dynamic_imports, configs)


def _module_names(folders: list[tuple[Path, str]]) -> Iterator[str]:
    """Those of the Python files beneath some folders, each given with its name as a package."""
    entered, count = set[Path](), 0
    while folders:
        folder, package = folders.pop()
        if not folder.is_dir() or folder.resolve() in entered:
            continue
        entered.add(folder.resolve())
        entries = list(os.scandir(folder)) if os.access(folder, os.R_OK | os.X_OK) else []
        if package and any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
            continue
        for entry in entries:
            stem = entry.name.removesuffix(".py")
            if stem.isidentifier() and entry.name.endswith(".py"):
                count += 1
                yield package if stem == "__init__" else f"{package}.{stem}".lstrip(".")
            elif stem.isidentifier() and entry.is_dir():
                folders.append((Path(entry.path), f"{package}.{stem}".lstrip(".")))
        if count > _MAX_MODULES or len(entered) > _MAX_FOLDERS:
            raise BadInput(
                "The generator imports by computed names, so every module of yours is a part of "
                f"its score, and by {folder} there are over {_MAX_MODULES:,} modules or "
                f"{_MAX_FOLDERS:,} folders. Run it from its project's own folder, or give that "
                "folder as --code."
            )


def _named_configs(tree: ast.Module) -> Iterator[str]:
    """As patterns, in which * stands for each field of an f-string."""
    for node in ast.walk(tree):
        match node:
            case ast.Constant(value=str(text)) if text.endswith(_CONFIG_SUFFIXES):
                yield glob.escape(text)
            case ast.JoinedStr(values=[ast.Constant(), *_] as parts):
                texts = (
                    glob.escape(str(p.value)) if isinstance(p, ast.Constant) else "*" for p in parts
                )
                if (pattern := "".join(texts)).endswith(_CONFIG_SUFFIXES):
                    yield pattern


def locate(name: str, folders: Sequence[Path]) -> Path | None:
    top, *inner = name.split(".")
    if top in _FIDFLEET_PACKAGES or top in sys.stdlib_module_names or not top.isidentifier():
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

"""Finds a generator's source, and the user modules that it imports, without running them."""

import ast
import glob
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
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
    """The path and contents of a module or configuration file.

    For a package with no __init__.py, `path` is its folder and `text` is empty.
    """

    path: Path
    text: bytes

    @property
    def is_package(self) -> bool:
        """Whether this is a package, with or without an __init__.py."""
        return self.path.name == "__init__.py" or self.path.suffix != ".py"


@dataclass(frozen=True)
class Code:
    """The user code that a generator can reach through its imports.

    Attributes:
        sources: The modules by name, without installed libraries.
        unresolved: Imported names that were not found. They may still be importable at run time, if
            the code changes sys.path first.
        dynamic_imports: Whether the code also imports by names that are computed at run time.
        configs: With dynamic imports, the configuration files that the code or an option names,
            keyed by that name.
    """

    sources: dict[str, Source]
    unresolved: frozenset[str]
    dynamic_imports: bool
    configs: dict[str, Source]

    def hashes(self, outside: Path | None = None) -> dict[str, str]:
        """Map each module and configuration file to its SHA-256.

        If the folder `outside` is given, include only the modules that are not inside it.
        """
        return {
            name: sha256(source.text)
            for name, source in sorted((self.sources | ({} if outside else self.configs)).items())
            if not (outside and source.path.is_relative_to(outside))
        }


def reachable_code(module: str, root: Path, options: Iterable[object] = ()) -> Code:
    """Collect the source of `module` and of the user modules that it imports, recursively.

    Modules are searched for in folders that the code adds to sys.path, in `root`, and then as
    Python would. The result has no sources if `module` itself is not found.

    Code with dynamic imports could reach any module in those folders, or in a user package that it
    imports. In that case all of them are included, along with the configuration files named by the
    code or by `options`, the values of the generator's `--option` arguments.
    """
    own_package, folders, dynamic_imports = module.partition(".")[0], [root], False
    found: dict[str, Source] = {}
    configs: dict[str, Source] = {}
    patterns = {glob.escape(each) for each in map(str, options) if each.endswith(_CONFIG_SUFFIXES)}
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
            patterns |= set(_named_configs(tree))
    if module not in found:
        return Code({}, frozenset(unresolved), dynamic_imports, {})
    if dynamic_imports:
        tops = [s.path for name, s in found.items() if "." not in name and s.is_package]
        packages = [path if path.is_dir() else path.parent for path in tops if not is_library(path)]
        for name in _module_names([*((f, "") for f in folders), *((p, p.name) for p in packages)]):
            path = None if name in found else locate(name, folders)
            if path and path.is_file() and not is_library(path):
                found[name] = Source(path, path.read_bytes())
        matches = (name for pattern in patterns for name in glob.glob(pattern, root_dir=root))
        paths = {name: root / name for name in matches if os.path.isfile(root / name)}
        configs = {name: Source(path, path.read_bytes()) for name, path in paths.items()}
    return Code(found, frozenset(unresolved), dynamic_imports, configs)


def _module_names(folders: list[tuple[Path, str]]) -> Iterator[str]:
    """Yield the module name of every Python file under `folders`, skipping virtual environments.

    Each folder is paired with its package name, which is "" for a folder on the search path.
    """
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
                "The generator imports by computed names, so all of your modules must be hashed, "
                f"but there are over {_MAX_MODULES:,} modules or {_MAX_FOLDERS:,} folders (the "
                f"search stopped at {folder}). Run it from its project's own folder, or give that "
                "folder as --code."
            )


def _named_configs(tree: ast.Module) -> Iterator[str]:
    """Yield a glob pattern for each configuration file named, with * for f-string fields."""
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
    """Find the file or package folder of the module `name`, searching `folders` first.

    Returns None for the standard library, for fidfleet, and if there is no Python source.
    """
    top, *inner = name.split(".")
    if top in _FIDFLEET_PACKAGES or top in sys.stdlib_module_names or not top.isidentifier():
        return None
    children = filter(None, (_child(folder, top) for folder in folders))
    path = min(children, key=Path.is_dir, default=None)
    if path is None or path.is_dir():  # installed packages outrank folders without __init__.py
        # Not importlib.util.find_spec, because that answers from modules imported earlier.
        spec = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
        if spec and spec.origin:
            path = Path(spec.origin) if spec.origin.endswith(".py") else None
        elif spec and path is None:
            path = next((Path(folder) for folder in spec.submodule_search_locations or ()), None)
    for part in inner:
        if path is None or (path.is_file() and path.name != "__init__.py"):
            return None
        path = _child(path if path.is_dir() else path.parent, part)
    return path


def _child(folder: Path, name: str) -> Path | None:
    for path in (folder / name / "__init__.py", folder / f"{name}.py"):
        if path.is_file():
            return path
    return folder / name if (folder / name).is_dir() else None


def _parse(source: Source) -> ast.Module:
    try:
        return ast.parse(source.text, str(source.path))
    except (SyntaxError, ValueError) as error:
        raise BadInput(f"{source.path} is not valid Python: {error}. Fix the syntax.") from error


def _added_folders(tree: ast.Module) -> Iterator[tuple[bool, str]]:
    """Yield (is_prepended, folder) for each string literal that is added to sys.path."""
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
    """Yield every module name that the code may import, and None for each dynamic import."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                try:
                    base = importlib.util.resolve_name("." * level + (module or ""), package)
                except ImportError:
                    continue  # an invalid relative import cannot load anything at run time either
                yield from (base, *(f"{base}.{alias.name}" for alias in aliases))
            case ast.Call(
                func=ast.Attribute(attr="import_module")
                | ast.Name(id="import_module" | "__import__"),
                args=[name, *_],
            ):
                literal = name.value if isinstance(name, ast.Constant) else None
                yield literal if isinstance(literal, str) and literal[:1] != "." else None

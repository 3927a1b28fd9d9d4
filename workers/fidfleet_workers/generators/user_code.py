"""Imports a user's generator from exactly the source that its job was planned with."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

from fidfleet_storage.errors import BadInput, WorkerUnusable
from fidfleet_storage.records.sets import Generator
from fidfleet_workers.generators.libraries import is_library
from fidfleet_workers.generators.registry import BUILT_IN
from fidfleet_workers.generators.source_code import Code, Source, locate, reachable_code


@dataclass(frozen=True)
class CodePolicy:
    """Which user code this process may run. The default, for the user's own process, allows any.

    Attributes:
        modules: The modules that may be imported, each with its submodules; None allows all.
        snapshots: Whether code shipped with `--code` may run.
    """

    modules: tuple[str, ...] | None = None
    snapshots: bool = True

    def check(self, generator: Generator) -> None:
        """Raise WorkerUnusable if this policy does not allow the generator's code."""
        if generator.name in BUILT_IN:
            return
        module = generator.name.partition(":")[0]
        if generator.snapshot and not self.snapshots:
            raise WorkerUnusable(
                "This worker does not run shipped code. Start it with --allow-code."
            )
        if generator.snapshot or self.modules is None:
            return
        if not any(f"{module}.".startswith(f"{allowed}.") for allowed in self.modules):
            raise WorkerUnusable(
                f"This worker may not import {module!r}. Start it with --allow-generator {module}."
            )


@contextmanager
def fresh_imports(generator: Generator, root: Path) -> Iterator[Callable[[], None]]:
    """Within the block, import the generator's modules anew, never from stale bytecode.

    `root` is the folder to import from: the shipped code, or the working directory. The caller's
    own copies of the modules are restored afterwards.

    Yields a function to call after running the generator. It raises BadInput if the generator
    imported a user module that is not hashed into the job's id.
    """
    importlib.invalidate_caches()
    code = reachable_code(generator.name.partition(":")[0], root, generator.options.values())
    if code.dynamic_imports and not generator.snapshot:
        # This machine may have modules that the job did not hash. They must not be imported.
        code = replace(code, sources={n: s for n, s in code.sources.items() if n in generator.code})
    _check_hashes(generator, code, root)
    packages = {name.partition(".")[0] for name in code.sources}

    def is_user_module(name: str) -> bool:
        """Check whether an imported module is the user's code rather than a library's.

        Lying outside the installed packages is not enough, because libraries also import code that
        they have generated.
        """
        if name.partition(".")[0] in packages:
            return True
        file = _user_file(name)
        if file is None:
            return False
        computed = code.dynamic_imports and locate(name, [root]) == file
        return file.is_relative_to(root) or name in code.unresolved or computed

    def check_complete() -> None:
        """Raise BadInput if a newly imported user module was neither hashed nor shipped."""
        for name in filter(is_user_module, sys.modules.keys() - before):
            file = _attribute(name, "__file__")
            hashed = name in code.sources and (not file or is_hashed(vars(sys.modules[name])))
            shipped = generator.snapshot and Path(str(file)).is_relative_to(root)
            if not (hashed or shipped or not str(file).endswith(".py")):
                raise BadInput(
                    f"{generator.name} imports {name} from {file}, by a name or a path that is "
                    "only known at run time, so an edit to it would go unnoticed. Write `import "
                    f"{name}` and give its folder in PYTHONPATH, or keep it inside --code DIR."
                )

    # A dynamic import could name any user module that the caller has loaded, so hide those too.
    own = [
        name
        for name in list(sys.modules)
        if name.partition(".")[0] in packages or (code.dynamic_imports and is_user_module(name))
    ]
    saved = {name: sys.modules.pop(name) for name in own}
    before = set(sys.modules)
    finder = _Finder(code.sources)
    sys.meta_path.insert(0, finder)
    sys.path.insert(0, str(root))
    try:
        yield check_complete
    finally:
        sys.meta_path.remove(finder)
        sys.path.remove(str(root))
        for name in [name for name in sys.modules.keys() - before if is_user_module(name)]:
            del sys.modules[name]
        sys.modules.update(saved)


def is_hashed(module_globals: Mapping[str, object]) -> bool:
    """Check whether a module was loaded from the source that is hashed into its job's id."""
    return isinstance(module_globals.get("__loader__"), _Loader)


def _attribute(module: str, name: str) -> object:
    """Read a module's attribute from __dict__, since getattr may trigger a lazy import."""
    return getattr(sys.modules[module], "__dict__", {}).get(name)


def _user_file(module: str) -> Path | None:
    """Return an imported module's file, or None if it belongs to a library or to fidfleet."""
    file = _attribute(module, "__file__")
    if not (isinstance(file, str) and os.path.isabs(file)) or module.startswith(("fidfleet", "__")):
        return None
    return None if is_library(Path(file)) else Path(file)


def _check_hashes(generator: Generator, code: Code, root: Path) -> None:
    """Raise WorkerUnusable if the code here differs from what the job was submitted with.

    Shipped code is skipped, because the snapshot's digest already covers it.
    """
    here = code.hashes(outside=root if generator.snapshot else None)
    differing = sorted({name for name, _ in here.items() ^ generator.code.items()})
    if differing:
        raise WorkerUnusable(
            f"The code of {', '.join(differing[:5])} in {root} is missing, or is not what the job "
            "was submitted with. Copy the same code there and submit again, or use --code DIR."
        )


class _Finder:
    """An import hook that serves the hashed sources in place of the files on disk."""

    def __init__(self, sources: dict[str, Source]) -> None:
        self._sources = sources

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        """Return a spec for a hashed module, or None to leave the import to Python."""
        source = self._sources.get(name)
        if source is None or source.path.is_dir():
            return None
        # If the code has changed sys.path, Python may find another module of this name.
        found = PathFinder.find_spec(name, path)
        other = Path(found.origin) if found and found.origin else source.path
        if other.resolve() != source.path.resolve() and other.read_bytes() != source.text:
            return None
        return importlib.util.spec_from_file_location(
            name, source.path, loader=_Loader(name, source)
        )


class _Loader(SourceFileLoader):
    """Loads a module from the source text that was hashed."""

    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, str(source.path))
        self._text = source.text

    def get_code(self, fullname: str) -> CodeType:
        """Compile the hashed text, ignoring any cached bytecode."""
        return compile(self._text, self.path, "exec", dont_inherit=True)

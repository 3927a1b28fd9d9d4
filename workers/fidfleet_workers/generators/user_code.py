"""Imports a user's generator from exactly the source that its job was planned with."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType

from fidfleet_storage.errors import BadInput, Unfit
from fidfleet_storage.records.sets import Generator
from fidfleet_workers.generators.catalogue import BUILT_IN
from fidfleet_workers.generators.source_code import Source, hashes, is_library, reachable_sources


@dataclass(frozen=True)
class CodePolicy:
    """Whose code may run here. The default, for the user's own process, allows any."""

    modules: tuple[str, ...] | None = None  # each with its submodules
    snapshots: bool = True

    def check(self, generator: Generator) -> None:
        if generator.name in BUILT_IN:
            return
        module = generator.name.partition(":")[0]
        if generator.snapshot and not self.snapshots:
            raise Unfit("This worker does not run shipped code. Start it with --allow-code.")
        if generator.snapshot or self.modules is None:
            return
        if not any(f"{module}.".startswith(f"{allowed}.") for allowed in self.modules):
            raise Unfit(
                f"This worker may not import {module!r}. Start it with --allow-generator {module}."
            )


@contextmanager
def imported_afresh(generator: Generator, root: Path) -> Iterator[Callable[[], None]]:
    """Within this block the generator's modules are imported anew, and never from stale bytecode.

    Afterwards the caller's own copies are back. Yields a check, to be called after running the
    generator, that it imported no module of the user's that the job's identity leaves out.
    """
    importlib.invalidate_caches()
    sources = reachable_sources(generator.name.partition(":")[0], root)
    _check_same(generator, sources, root)
    packages = {name.partition(".")[0] for name in sources}

    def is_users(name: str) -> bool:
        if name.partition(".")[0] in packages:
            return True
        # From __dict__, because a lazy module may import things on any attribute access.
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.startswith(("fidfleet", "__")):
            return False
        return file.startswith(str(root)) and not is_library(Path(file))

    def check_complete() -> None:
        for name in sys.modules.keys() - before - sources.keys():
            if is_users(name) and not generator.snapshot:
                raise BadInput(
                    f"{generator.name} imports {name} by a name that is only known at run time, "
                    f"so an edit to it would go unnoticed. Add `import {name}`, or use --code DIR."
                )

    own = [name for name in sys.modules if name.partition(".")[0] in packages]
    set_aside = {name: sys.modules.pop(name) for name in own}
    before = set(sys.modules)
    finder = _Finder(sources)
    sys.meta_path.insert(0, finder)
    sys.path.insert(0, str(root))
    try:
        yield check_complete
    finally:
        sys.meta_path.remove(finder)
        sys.path.remove(str(root))
        for name in [name for name in sys.modules.keys() - before if is_users(name)]:
            del sys.modules[name]
        sys.modules.update(set_aside)


def _check_same(generator: Generator, sources: dict[str, Source], root: Path) -> None:
    if generator.snapshot:
        return  # its digest covers every file in it
    here = hashes(sources)
    differing = sorted({name for name, _ in here.items() ^ generator.code.items()})
    if differing:
        raise Unfit(
            f"The code of {', '.join(differing[:5])} in {root} is missing, or is not what the job "
            "was submitted with. Copy the same code there and submit again, or use --code DIR."
        )


class _Finder:
    def __init__(self, sources: dict[str, Source]) -> None:
        self._sources = sources

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        source = self._sources.get(name)
        if source is None or source.path.is_dir():
            return None
        return importlib.util.spec_from_file_location(
            name, source.path, loader=_Loader(name, source)
        )


class _Loader(SourceFileLoader):
    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, str(source.path))
        self._text = source.text

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._text, self.path, "exec", dont_inherit=True)

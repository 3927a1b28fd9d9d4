"""Inert stand-ins for the classes, functions and objects that a pickle names.

Nothing that a file names is imported or called, so safety does not rest on the lists here. They
only separate saved data, which is passed over, from a pickle that is meant to run code.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from fidfleet_workers.checkpoints.errors import LOAD_IT_YOURSELF, Unreadable, runs_code

_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_REACHES_THE_SYSTEM = re.compile(
    r"(os|posix|nt|sys|subprocess|commands|shutil|_?socket|runpy|importlib|pty|_?ctypes|_?pickle"
    r"|marshal|code|pdb|timeit|webbrowser)\..*"
    r"|builtins\.(exec|eval|execfile|compile|open|__import__|breakpoint)|_?io\.(open|FileIO)"
    r"|types\.(CodeType|FunctionType)"
)
_STYLEGAN = re.compile(r"torch_utils\.persistence\.|dnnlib\.tflib\.")
_BUILDS_DATA = re.compile(
    r"(collections|datetime|copyreg|itertools)\.\w+|_codecs\.encode|_?operator\.(getitem|\w+getter)"
    r"|builtins\.(dict|list|tuple|set|frozenset|int|long|float|complex|bool|str|unicode|bytes"
    r"|bytearray|x?range|slice|object|type|getattr)"
    r"|functools\.partial|re\._compile|time\.struct_time|array\.array|pytz\._p|logging\.getLogger"
    r"|numpy\.(dtype|ndarray|.*\.(scalar|_frombuffer))"
    r"|torch\.(device|serialization\._get_layout|storage\._load_from_bytes)"
    r"|(.*\.)?_*[A-Z]\w*"  # a class, by the naming convention
    r"|.*(rebuild|reconstruct|unpickle|_restore|_ctor|_new_)\w*"  # a library's own pickle helper
)


@dataclass(frozen=True)
class Global:
    """A class, function or constant, by its dotted name."""

    name: str


@dataclass(eq=False, repr=False)
class Placeholder:
    """All that the pickle would have passed to an object of the class `name`."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)  # of a subclass of dict
    elements: list[Any] = field(default_factory=list)  # of a subclass of list or set

    @property
    def attributes(self) -> dict[Any, Any]:
        """The object's attributes, or nothing if it saved its state in a form of its own."""
        has_slots = isinstance(self.state, tuple) and len(self.state) == 2
        parts = self.state if has_slots else (self.state,)
        return next((part for part in parts if isinstance(part, dict) and part), {})

    @property
    def is_module(self) -> bool:
        return "_modules" in self.attributes and "_parameters" in self.attributes


def to_global(module: str, name: str) -> Global:
    dotted = f"{_PYTHON_2_MODULES.get(module, module)}.{name}"
    if len(dotted) > 500 or _REACHES_THE_SYSTEM.fullmatch(dotted):
        raise runs_code(dotted)
    if _STYLEGAN.match(dotted):
        raise stylegan_pickle()
    return Global(dotted)


def check_call(function: object) -> str:
    """The name of what the pickle would call, provided that the call only builds data."""
    match function:
        case Global(name):
            pass
        case Placeholder("builtins.getattr", (Global(owner), str(method))):
            name = f"{owner}.{method[:100]}"
        case Placeholder(name):
            raise runs_code(name)
        case _:
            raise ValueError("the pickle calls something that is not callable")
    if not _BUILDS_DATA.fullmatch(name):
        raise runs_code(name)
    return name


def stylegan_pickle() -> Unreadable:
    return Unreadable(
        "is a StyleGAN-style pickle of whole networks, and loading it runs their code. "
        f"Save the state_dict of its G_ema; or, {LOAD_IT_YOURSELF}"
    )

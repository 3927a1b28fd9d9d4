"""Inert stand-ins for the classes, functions and objects that a pickle names.

Nothing that a file names is imported or called, so safety does not depend on the lists here. They
only distinguish saved data, which is accepted, from a pickle that is meant to run code.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from fidfleet_workers.checkpoints.errors import LOAD_IT_YOURSELF, ReadFailure, unsafe_pickle

_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_UNSAFE_GLOBALS = re.compile(
    r"(os|posix|nt|sys|subprocess|commands|shutil|_?socket|runpy|importlib|pty|_?ctypes|_?pickle"
    r"|marshal|code|pdb|timeit|webbrowser)\..*"
    r"|builtins\.(exec|eval|execfile|compile|open|__import__|breakpoint)|_?io\.(open|FileIO)"
    r"|types\.(CodeType|FunctionType)"
)
_STYLEGAN = re.compile(r"torch_utils\.persistence\.|dnnlib\.tflib\.")
_DATA_CONSTRUCTORS = re.compile(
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
    """A reference to a class, function or constant, by its dotted name."""

    name: str


@dataclass(eq=False, repr=False)
class Placeholder:
    """A record of an object that the pickle would have built, or of a call it would have made.

    Attributes:
        name: The dotted name of the class or function.
        arguments: The arguments of the call.
        state: What would have been passed to `__setstate__`.
        items: The entries, if the class is a subclass of dict.
        elements: The elements, if the class is a subclass of list or set.
    """

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)

    @property
    def attributes(self) -> dict[Any, Any]:
        """The object's attributes by name, or an empty dict if its state has a custom format."""
        has_slots = isinstance(self.state, tuple) and len(self.state) == 2
        parts = self.state if has_slots else (self.state,)
        return next((part for part in parts if isinstance(part, dict) and part), {})

    @property
    def is_module(self) -> bool:
        """Whether the object is a pickled `nn.Module`."""
        return "_modules" in self.attributes and "_parameters" in self.attributes


def to_global(module: str, name: str) -> Global:
    """Make the `Global` for `module.name`, refusing unsafe names and StyleGAN's pickled code."""
    dotted = f"{_PYTHON_2_MODULES.get(module, module)}.{name}"
    if len(dotted) > 500 or _UNSAFE_GLOBALS.fullmatch(dotted):
        raise unsafe_pickle(dotted)
    if _STYLEGAN.match(dotted):
        raise stylegan_pickle()
    return Global(dotted)


def check_call(function: object) -> str:
    """Check that a call in a pickle would only build data, and return the callee's dotted name."""
    match function:
        case Global(name):
            pass
        case Placeholder("builtins.getattr", (Global(owner), str(method))):
            name = f"{owner}.{method[:100]}"
        case Placeholder(name):
            raise unsafe_pickle(name)
        case _:
            raise ValueError("the pickle calls something that is not callable")
    if not _DATA_CONSTRUCTORS.fullmatch(name):
        raise unsafe_pickle(name)
    return name


def stylegan_pickle() -> ReadFailure:
    """Build the error for a StyleGAN pickle, which holds whole networks and their code."""
    return ReadFailure(
        "is a StyleGAN-style pickle of whole networks, and loading it runs their code. "
        f"Save the state_dict of its G_ema; or, {LOAD_IT_YOURSELF}"
    )

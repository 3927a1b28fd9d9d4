"""Reads a pickle of any protocol as plain data, with time and memory bounded by its size."""

import pickletools
from collections.abc import Callable, Sized
from typing import IO, Any

from fidfleet_workers.checkpoints.errors import expands_too_much
from fidfleet_workers.checkpoints.placeholders import Global, Placeholder, check_call, to_global

Build = Callable[[Placeholder], object]
"""Returns the value that a call stands for, such as a tensor, or else the placeholder itself."""

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BYTEARRAY8"),
}
_DICTS = {"builtins.dict", "collections.OrderedDict", "collections.Counter"}
_LISTS = {"builtins.list", "collections.deque"}
_COPYING_CALLS = {*_DICTS, *_LISTS, "_codecs.encode", "torch.storage._load_from_bytes"}
_MAX_OPCODES = 50_000_000


def read_pickle(file: IO[bytes], build: Build) -> Any:
    """Read one pickle from `file`, without importing or calling anything that it names.

    `build` is given each call other than those that make built-in containers and bytes, and returns
    the value to use for it. A persistent id reaches `build` as a call named "persistent".
    """
    reader = _Reader(build)
    start = file.tell()
    for step, (opcode, argument, position) in enumerate(pickletools.genops(file)):
        reader.apply(opcode.name, argument)
        # Limit copying: a pickle can pass one long list or string to any number of calls.
        if reader.copied > 4 * ((position or 0) - start) + 1_000_000 or step > _MAX_OPCODES:
            raise expands_too_much()
    return reader.stack.pop()


class _Reader:
    """Pickle's stack machine. Sets become lists, so that their items are never hashed."""

    def __init__(self, build: Build) -> None:
        self.build = build
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.copied = 0

    def apply(self, opcode: str, argument: Any) -> None:
        """Execute one opcode, given its name and its decoded argument."""
        match opcode:
            case _ if opcode in _LITERALS:
                self.stack.append(argument)
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self.memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = self.stack[-1]
            case "MARK":
                self.outer_stacks.append(self.stack)
                self.stack = []
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                target = self.stack[-1]
                (target.elements if isinstance(target, Placeholder) else target).extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                target = self.stack[-1]
                (target.items if isinstance(target, Placeholder) else target).update(_dict(items))
            case "BUILD":
                state = self.stack.pop()
                if isinstance(self.stack[-1], Placeholder):
                    self.stack[-1].state = state
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._pop_to_mark()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = self._value(opcode, argument)
                self.stack.append(value)

    def _value(self, opcode: str, argument: Any) -> object:
        match opcode:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self.memo[argument]
            case "DUP":
                return self.stack[-1]
            case "NEWTRUE" | "NEWFALSE":
                return opcode == "NEWTRUE"
            case "EMPTY_TUPLE":
                return ()
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return {}
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "LIST" | "FROZENSET":
                return self._pop_to_mark()
            case "DICT":
                return _dict(self._pop_to_mark())
            case "GLOBAL" | "STACK_GLOBAL":
                parts = argument.split(" ", 1) if opcode == "GLOBAL" else self._pop(2)
                if all(isinstance(part, str) for part in parts):
                    return to_global(*parts)
            case "BINPERSID":
                return self.build(Placeholder("persistent", tuple(self._pop(1))))
            case "REDUCE":
                function, arguments = self._pop(2)
                return self._call(check_call(function), arguments)
            case "NEWOBJ" | "NEWOBJ_EX":
                kind, arguments, *keywords = self._pop(2 if opcode == "NEWOBJ" else 3)
                if isinstance(kind, Global) and isinstance(arguments, tuple):
                    return Placeholder(kind.name, arguments, elements=keywords)
            case "INST":
                name = check_call(to_global(*argument.split(" ", 1)))
                return self._call(name, tuple(self._pop_to_mark()))
            case "OBJ":
                function, *arguments = self._pop_to_mark()
                return self._call(check_call(function), tuple(arguments))
        raise ValueError(f"unexpected {opcode} in the pickle")

    def _call(self, name: str, arguments: object) -> object:
        if not isinstance(arguments, tuple):
            raise ValueError("the arguments of a call are not a tuple")
        first = arguments[0] if arguments else ()
        if name in _COPYING_CALLS and isinstance(first, Sized):
            self.copied += len(first)
        if name in _DICTS and isinstance(first, dict):
            return dict(first)
        if name in _DICTS and isinstance(first, list | tuple):
            return _dict([part for key, value in first for part in (key, value)])
        if name in _LISTS and isinstance(first, list | tuple):
            return list(first)
        if name == "_codecs.encode" and isinstance(first, str):  # how protocol 2 stores bytes
            return first.encode("latin-1")
        if name == "collections.defaultdict":
            return {}
        return self.build(Placeholder(name, arguments))

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        items, self.stack = self.stack, self.outer_stacks.pop()
        return items


def _dict(keys_and_values: list[Any]) -> dict[Any, Any]:
    return dict(zip(map(_hashable_key, keys_and_values[::2]), keys_and_values[1::2], strict=True))


def _hashable_key(key: object) -> object:
    """Wrap a nested key in a placeholder: hashing tuples that share items can take for ever."""
    parts = key if isinstance(key, tuple) and len(key) <= 16 else (key,)
    if any(isinstance(part, tuple | list | dict | bytearray) for part in parts):
        return Placeholder("builtins.tuple", (key,))
    return key

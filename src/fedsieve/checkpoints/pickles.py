"""PyTorch's safe loader runs no code, but a few bytes can still make it fill the memory or spin. This screens them."""

import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fedsieve.checkpoints.limits import Limits

_DEEPEST = 100
_TANGLED = "the file's structure is too large or too tangled for a checkpoint of this model"
_CHANGING = ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "BUILD")

_TENSOR_PARTS = re.compile(r"torch\._utils\._rebuild_(tensor_v[23]|parameter)")
_CONTAINERS = re.compile(r"collections\.(OrderedDict|Counter)|builtins\.(set|complex)|torch\.(Size|device)")
_STORAGES = re.compile(r"torch\.([A-Z]\w+Storage|storage\.UntypedStorage)")
_DTYPES = {str(value) for value in vars(torch).values() if isinstance(value, torch.dtype)}
_BYTES = "_codecs.encode"
# What training scripts save beside the weights. None of it is needed, so none of it is built.
_EXTRAS = re.compile(
    r"argparse\.Namespace|types\.SimpleNamespace|pathlib\.(_local\.)?\w*Path|datetime\.(date|datetime|time\w*)"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))|torch\.torch_version\.TorchVersion"
    r"|builtins\.(dict|list|int|float|str|bytes|range|slice|frozenset)"
)
_FILLED_EXTRAS: dict[str, Callable[..., Any]] = {
    "collections.defaultdict": lambda *_: {},
    "collections.deque": lambda *_: [],
}
_PYTHON_2 = {"long": "int", "unicode": "str", "xrange": "range"}


class PythonObject:
    """Stands in for an object that is no part of the weights."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


@dataclass(slots=True)
class _Value:
    """The outline of something that the pickle builds."""

    opcode: str
    text: str = ""  # a string's own, a global's name, or that of a tuple's last item
    size: int = 1  # with every shared part counted each time
    depth: int = 0
    has_tensor: bool = False
    shared: bool = False

    def take(self, parts: list["_Value"]) -> None:
        for part in parts:
            self.size += part.size
            self.depth = max(self.depth, part.depth + 1)
            self.has_tensor |= part.has_tensor
        # What grows after it was shared has been counted too small.
        if self.shared or self.depth > _DEEPEST:
            raise ValueError(_TANGLED)


def screen(pickled: bytes, limits: Limits) -> dict[str, Callable[..., Any]]:
    """Refuse a pickle that is not a checkpoint's. Returns the stand-ins with which to load it, by name."""
    stacks: list[list[_Value]] = [[]]  # each mark opens another
    memo: dict[object, _Value] = {}
    stand_ins: dict[str, Callable[..., Any]] = {}
    steps = 0
    for opcode, argument, _ in pickletools.genops(pickled):
        name, steps = opcode.name, steps + 1
        if opcode.proto > 2:
            raise ValueError("PyTorch's safe loader cannot read the file: save it with the default pickle_protocol")
        if name == "MARK":
            stacks.append([])
        elif name.endswith("PUT"):
            memo[argument] = stacks[-1][-1]
        elif name.endswith("GET"):
            # Tuples that hold each other many times over take for ever to hash.
            stacks[-1].append(value := memo[argument])
            value.shared, steps = True, steps + value.size
        elif name == "GLOBAL":
            stacks[-1].append(_Value(name, _allowed(str(argument), stand_ins)))
        elif opcode.stack_after:
            parts = _operands(opcode, stacks)
            stacks[-1].append(_built(name, argument, parts))
        if steps > limits.pickle_steps:
            raise ValueError(_TANGLED)
    return stand_ins


def _allowed(asked: str, stand_ins: dict[str, Callable[..., Any]]) -> str:
    """A global's full name, if a checkpoint may hold it. Any stand-in for it is added to `stand_ins`."""
    module, _, name = asked.partition(" ")
    name = f"builtins.{_PYTHON_2.get(name, name)}" if module == "__builtin__" else f"{module}.{name}"
    if name in _FILLED_EXTRAS or _EXTRAS.fullmatch(name):
        stand_ins[name] = _FILLED_EXTRAS.get(name, PythonObject)
    elif not (
        name == _BYTES or name in _DTYPES or any(p.fullmatch(name) for p in (_TENSOR_PARTS, _CONTAINERS, _STORAGES))
    ):
        raise ValueError(f"the file holds a Python object ({name[:80]}), not only weights: save a state_dict()")
    return name


def _operands(opcode: pickletools.OpcodeInfo, stacks: list[list[_Value]]) -> list[_Value]:
    count, marked = len(opcode.stack_before), []
    if pickletools.markobject in opcode.stack_before:
        count, marked = opcode.stack_before.index(pickletools.markobject), stacks.pop()
    return [stacks[-1].pop() for _ in range(count)][::-1] + marked


def _built(opcode: str, argument: object, parts: list[_Value]) -> _Value:
    if isinstance(argument, str):
        return _Value(opcode, argument, size=1 + len(argument) // 256)
    if opcode in ("REDUCE", "NEWOBJ") and not _is_plain_call(*parts):
        raise ValueError("the file builds an object in a way that no checkpoint does")
    if opcode == "BUILD" and parts[1].has_tensor and parts[1].opcode != "EMPTY_DICT":
        raise ValueError("the file fills an object in a way that no checkpoint does")
    if opcode in _CHANGING:
        value, *parts = parts
    else:
        text = parts[-1].text if parts and "TUPLE" in opcode else ""
        value = _Value(opcode, text, has_tensor=opcode == "BINPERSID")
    value.take(parts)
    return value


def _is_plain_call(function: _Value, arguments: _Value) -> bool:
    if function.opcode != "GLOBAL" or "TUPLE" not in arguments.opcode or _STORAGES.fullmatch(function.text):
        return False
    if function.text == _BYTES:  # other codecs can double their input at each call
        return arguments.text == "latin1" and arguments.opcode == "TUPLE2"
    # A container would walk through a tensor, and one stored value can pose as billions.
    return not (arguments.has_tensor and _CONTAINERS.fullmatch(function.text))

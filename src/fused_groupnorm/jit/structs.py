"""Describes a struct once, to get both its C++ declaration and its bytes from Python."""

import ctypes
import operator
import struct
from typing import Any, NamedTuple


class Number(NamedTuple):
    name: str  # in C++
    c_type: Any


U32 = Number("u32", ctypes.c_uint32)
I64 = Number("i64", ctypes.c_int64)
FLOAT = Number("float", ctypes.c_float)
DOUBLE = Number("double", ctypes.c_double)
READ = Number("const void*", ctypes.c_uint64)
WRITTEN = Number("void*", ctypes.c_uint64)
BYTES = Number("char*", ctypes.c_uint64)


class Array(NamedTuple):
    """It is given as the bytes of its first elements. The others are zeros."""

    element: "Number | Struct"
    length: int

    @property
    def c_type(self) -> Any:
        return self.element.c_type * self.length


class Struct:
    """A C++ struct that Python can pack. ctypes lays out its fields by the same rules as NVRTC."""

    def __init__(self, name: str, /, **fields: "Number | Struct | Array") -> None:
        self.name, self.fields = name, fields
        layout = [(field, kind.c_type) for field, kind in fields.items()]
        self.c_type: Any = type(name, (ctypes.Structure,), {"_fields_": layout})
        self.size = ctypes.sizeof(self.c_type)
        # struct.pack is faster than ctypes, and checks ranges. Hot code calls it directly.
        self.in_order = struct.Struct(f"={self.format_of(tuple(fields))}").pack
        first, *others = fields
        self._ordered = operator.itemgetter(*fields) if others else lambda given: (given[first],)

    def __call__(self, **values: Any) -> bytes:
        """Packs the values into the struct's bytes. A nested struct is given as its own bytes."""
        if values.keys() != self.fields.keys():
            differences = sorted(values.keys() ^ self.fields.keys())
            raise TypeError(f"{self.name} and its values differ in {differences}")
        try:
            return self.in_order(*self._ordered(values))
        except struct.error as error:
            raise OverflowError(f"{self.name} cannot hold {values}: {error}") from error

    def with_members(self) -> list["Struct"]:
        """The structs in this one and then itself, in an order in which C++ can declare them."""
        kinds = (kind.element if isinstance(kind, Array) else kind for kind in self.fields.values())
        members = (kind for kind in kinds if isinstance(kind, Struct))
        return [*dict.fromkeys(each for member in members for each in member.with_members()), self]

    def source(self) -> str:
        members = "".join(
            f"  {kind.element.name} {field}[{kind.length}];\n"
            if isinstance(kind, Array)
            else f"  {kind.name} {field};\n"
            for field, kind in self.fields.items()
        )
        size_check = f"static_assert(sizeof({self.name}) == {self.size});\n"
        return f"struct {self.name} {{\n{members}}};\n{size_check}"

    def format_of(self, names: tuple[str, ...]) -> str:
        """Returns a ``struct.pack`` format that writes these fields, and zeroes the others."""
        if list(names) != [field for field in self.fields if field in names]:
            raise TypeError(f"{names} are not fields of {self.name} in their order")
        format, end = "", 0
        for name in names:
            kind = self.fields[name]
            code = _CODES.get(kind.c_type) or f"{ctypes.sizeof(kind.c_type)}s"
            offset = getattr(self.c_type, name).offset
            format += f"{offset - end}x{code}" if offset > end else code
            end = offset + struct.calcsize(code)
        return f"{format}{self.size - end}x"


_CODES = {U32.c_type: "I", I64.c_type: "q", FLOAT.c_type: "f", DOUBLE.c_type: "d", READ.c_type: "Q"}

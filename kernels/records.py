"""Structs that the host passes to kernels. A record's fields are named once, in Python, and give its typedef.

    @dataclass(frozen=True)
    class Axis(Record):
        size: Long
        moves: Annotated[tuple[Int, ...], 3]

    Launch(source.declaring(Axis), ..., arguments=(Axis(size=7, moves=(0, 1, 1)).packed(),))

Fields lie as in C, each at a multiple of its own alignment. A value that does not fit its field raises.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

Int = Annotated[int, "int"]
UInt = Annotated[int, "uint"]
Long = Annotated[int, "long"]
ULong = Annotated[int, "ulong"]
Float = Annotated[float, "float"]

_FORMATS = {"int": "i", "uint": "I", "long": "q", "ulong": "Q", "float": "f"}


@dataclass(slots=True, unsafe_hash=True)  # A frozen one takes twice as long to make.
class ByValue:
    """A struct that a kernel takes by value. It serves as a NumPy scalar does, with no need for NumPy."""

    raw: bytes

    def tobytes(self) -> bytes:
        return self.raw


class Record:
    """The base of a dataclass whose fields are the scalars above, other records, or arrays of either."""

    def packed(self) -> ByValue:
        layout = _layout(type(self))
        return ByValue(layout.packer.pack(*(layout.flat(self) if layout.flat else self._scalars())))

    def initializer(self) -> str:
        """As OpenCL C, for a record of integers that is compiled in: `const Axis axis = AXIS;`."""
        return _braced(self)

    def _scalars(self) -> Iterator[int | float]:
        for field in _layout(type(self)).fields:
            value = getattr(self, field.name)
            if field.length is not None and len(value) != field.length:
                raise ValueError(f"{field.name} has {field.length} elements, not {len(value)}")
            for element in (value,) if field.length is None else value:
                yield from element._scalars() if isinstance(element, Record) else (element,)


def typedefs(records: tuple[type[Record], ...]) -> tuple[str, ...]:
    """Of these records and the records inside them, each once and before its first use."""
    return tuple(dict.fromkeys(text for record in records for text in _layout(record).typedefs))


class _Field(NamedTuple):
    name: str
    element: str | type[Record]
    length: int | None


class _Layout(NamedTuple):
    fields: list[_Field]
    packer: struct.Struct
    alignment: int
    typedefs: list[str]
    flat: Callable[[Record], tuple[int | float, ...]] | None
    """A quick way to the values, if it has several and all are scalars."""


_layouts: dict[type[Record], _Layout] = {}


def _layout(record: type[Record]) -> _Layout:
    if record not in _layouts:
        _layouts[record] = _new_layout(record)
    return _layouts[record]


def _new_layout(record: type[Record]) -> _Layout:
    fields = [_field(name, hint) for name, hint in get_type_hints(record, include_extras=True).items()]
    formats, alignment, inner_typedefs, members = "", 1, [], ""
    for name, element, length in fields:
        if isinstance(element, str):
            type_name, one, aligned = element, _FORMATS[element], struct.calcsize("=" + _FORMATS[element])
        else:
            inner = _layout(element)
            type_name, one, aligned = element.__name__, inner.packer.format[1:], inner.alignment
            inner_typedefs += inner.typedefs
        formats = _padded(formats, aligned) + one * (length or 1)
        alignment = max(alignment, aligned)
        members += f"    {type_name} {name}{f'[{length}]' if length else ''};\n"
    typedef = f"typedef struct {{\n{members}}} {record.__name__};\n"
    is_flat = len(fields) > 1 and all(isinstance(field.element, str) and not field.length for field in fields)
    flat = attrgetter(*(field.name for field in fields)) if is_flat else None
    return _Layout(
        fields, struct.Struct("=" + _padded(formats, alignment)), alignment, [*inner_typedefs, typedef], flat
    )


def _field(name: str, hint: Any) -> _Field:
    if get_origin(hint) is not Annotated:
        return _Field(name, hint, None)
    python_type, detail = get_args(hint)
    if isinstance(detail, str):
        return _Field(name, detail, None)
    return _field(name, get_args(python_type)[0])._replace(length=detail)


def _padded(formats: str, alignment: int) -> str:
    return formats + "x" * (-struct.calcsize("=" + formats) % alignment)


def _braced(value: Any) -> str:
    if isinstance(value, Record):
        value = [getattr(value, field.name) for field in _layout(type(value)).fields]
    return f"{{{','.join(map(_braced, value))}}}" if isinstance(value, tuple | list) else str(int(value))

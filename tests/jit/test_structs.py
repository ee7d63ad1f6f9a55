"""The structs that Python fills and the kernels read."""

import ctypes
import re
import struct

import pytest

from fused_groupnorm.jit.structs import DOUBLE, I64, READ, U32, Struct
from fused_groupnorm.norm.launching import parameters
from fused_groupnorm.norm.launching.arguments import packer
from fused_groupnorm.norm.launching.parameters import LIBRARY, Geometry, Parameters, Tensors
from fused_groupnorm.norm.planner import constants

Padded = Struct("Padded", count=U32, offset=I64, ratio=DOUBLE, address=READ, last=U32)
VALUES = {"count": 2**32 - 1, "offset": -(2**63), "ratio": 0.1, "address": 2**64 - 1, "last": 5}


def test_instance_holds_its_values():
    instance = Padded.c_type.from_buffer_copy(Padded(**VALUES))
    assert {field: getattr(instance, field) for field in VALUES} == VALUES


def test_missing_field_is_refused():
    with pytest.raises(TypeError, match=r"Padded .* \['last', 'ratio'\]"):
        Padded(count=1, offset=2, address=3)


def test_unknown_field_is_refused():
    with pytest.raises(TypeError, match=r"Padded .* \['lost'\]"):
        Padded(**VALUES, lost=1)


@pytest.mark.parametrize(
    ("field", "value"),
    [("count", 2**32), ("count", -1), ("offset", 2**63), ("address", 2**64), ("address", -1)],
)
def test_value_that_does_not_fit_is_refused(field, value):
    with pytest.raises(OverflowError, match=rf"Padded cannot hold .*'{field}': {value}"):
        Padded(**VALUES | {field: value})


@pytest.mark.parametrize("names", [("eps", "eps"), ("eps", "epsilon")], ids=str)
def test_packer_takes_only_fields_and_each_once(names):
    with pytest.raises((TypeError, ValueError), match="'eps"):
        packer(*names)


@pytest.mark.parametrize("names", [tuple(VALUES), ("offset", "address"), ("count",), ()], ids=str)
def test_format_pads_as_ctypes_does(names):
    values = {name: VALUES[name] for name in names}
    packed = struct.pack(f"={Padded.format_of(names)}", *values.values())
    assert packed == bytes(Padded.c_type(**values))


@pytest.mark.parametrize(
    "chosen",
    [slice(None), slice(0, None, 2), slice(1, None, 2), slice(None, 3, -3), slice(0)],
    ids=str,
)
def test_packer_writes_the_struct_and_zeroes_what_is_not_named(chosen):
    names = list(Tensors.fields)[chosen]
    large = {name: 2**31 if Tensors.fields[name] is U32 else 2**40 for name in names}
    values = {name: large[name] + place for place, name in enumerate(names)}
    geometry = bytes(1 + place % 200 for place in range(Geometry.size))
    expected = Parameters.c_type(
        geometry=Geometry.c_type.from_buffer_copy(geometry), tensors=Tensors.c_type(**values)
    )
    dirty = ctypes.create_string_buffer(b"\xff" * Parameters.size, Parameters.size)
    packer(*names)(dirty, 0, geometry, *values.values())
    assert dirty.raw == bytes(expected)


def test_source_declares_the_fields_and_checks_the_size():
    assert Struct("Outer", inner=Padded, data=READ, count=U32).source() == (
        "struct Outer {\n  Padded inner;\n  const void* data;\n  u32 count;\n};\n"
        "static_assert(sizeof(Outer) == 56);\n"
    )


def test_header_declares_every_field_of_every_struct():
    header = LIBRARY.headers["generated/parameters.cuh"]
    declared = {
        name: re.findall(r"  (.+) (\w+);", body)
        for name, body in re.findall(r"struct (\w+) \{(.*?)\};", header, re.DOTALL)
    }
    assert declared == {
        name: [(kind.name, field) for field, kind in value.fields.items()]
        for name, value in vars(parameters).items()
        if isinstance(value, Struct)
    }


def test_header_declares_every_constant():
    header = LIBRARY.headers["generated/constants.cuh"]
    declared = dict(re.findall(r"constexpr u32 k(\w+) = (\d+);", header))
    assert (declared.pop("WarpSize"), declared.pop("LargestCluster")) == ("32", "16")
    assert {name.upper(): int(value) for name, value in declared.items()} == {
        name.replace("_", ""): value
        for name, value in vars(constants).items()
        if not name.startswith("_")
    }


def lines_of(struct, offset, names):
    """Of constant memory, on sm_90."""
    fields = [getattr(struct.c_type, name) for name in names.split()]
    return {(0x210 + offset + f.offset + end) // 64 for f in fields for end in (0, f.size - 1)}


def test_plain_forward_reads_few_lines_of_its_parameters():
    tensors = "eps output statistics scratch input weight bias"
    assert len(lines_of(Tensors, Parameters.c_type.tensors.offset, tensors)) == 1
    geometry = (
        "spatial step_stride group_sets adjacent_threads channels set_channels columns "
        "column_threads base_steps longer_threads team_blocks row_parts group_size prefetch_steps "
        "inbox_offset groups set_groups"
    )
    assert len(lines_of(Geometry, 0, geometry)) == 2

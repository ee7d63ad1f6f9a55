"""Turns the chosen regions channels-last, and gives stock's strides to all that could tell.

A node is *changed* if its strides may differ from those in the stock model. A changed tensor flows
only into the ops of tested_ops.py. Any other op, and the graph's caller, gets it *restored*.
"""

from typing import Any

from torch.fx import Node

from ...strided import launch
from ..analysis.axes import only_dimension
from ..analysis.calls import (
    CONVOLUTIONS,
    NORM,
    POOLS,
    SHUFFLES,
    arguments_of,
    input_of,
    is_everywhere,
    is_size_query,
    name_of,
)
from ..analysis.gradient_flow import exposed_gradients
from ..analysis.values import MOST_ELEMENTS, known, value_of
from ..ops import autograd_ops, copies, doubling_ops, parameter_ops
from ..ops.orders import Order, channels_last
from ..program import Program, readers
from .regions import activations_of, channels_last_nodes, is_channels_last_in_stock
from .tested_ops import RESULT_IS_CONTIGUOUS, assigned_source, takes_any_layout

_COPYING_FORM = {"view": "reshape", "view_as": "reshape_as"}
_SHUFFLES = {"pixel_shuffle": copies.pixel_shuffled, "pixel_unshuffle": copies.pixel_unshuffled}


def choose_layouts(program: Program) -> None:
    program.outputs_in_any_layout = program.permissions.outputs_in_any_layout(program.graph)
    program.channels_last = channels_last_nodes(program)
    _Layouts(program).apply()
    program.restrided.clear()


class _Layouts:
    def __init__(self, program: Program) -> None:
        self._program, self._memory = program, program.memory
        self._turned = program.channels_last
        self._changed = program.in_other_layout
        self._restored: dict[Node, Node] = {}
        self._entered: dict[Node, Node] = {}
        self._tolerant: set[Node] = set()
        self._free_outputs = program.outputs_in_any_layout
        self._exposed_gradients = exposed_gradients(program.graph)
        for node in reversed(program.graph.nodes):
            if self._is_one_of_many_clones(node):
                self._turned.discard(node)
                continue
            # What is not dense cannot be restored, so its readers have to take it as it comes.
            if takes_any_layout(program, node) and (
                known(node).order is not None
                or all(
                    user in self._tolerant or self._assigns(user, node) for user in readers(node)
                )
            ):
                self._tolerant.add(node)

    def apply(self) -> None:
        for node in list(self._program.graph.nodes):
            if node in self._turned:
                self._turn(node)
            elif node in self._program.joined_frames:  # for which PyTorch's ``pad`` is slower
                options = *arguments_of(node, "pad").values(), known(node).order
                self._program.retarget(node, copies.padded, *options)
            changed = [input for input in node.all_input_nodes if input in self._changed]
            if len(changed) == 1 and self._assigns(node, *changed):
                self._program.retarget(node, copies.assign, *node.args)
            elif node not in self._tolerant:
                for input in () if is_size_query(node) else changed:
                    if not (node.op == "output" and input in self._free_outputs):
                        node.replace_input_with(input, self._restore(input, node))
            elif changed and name_of(node) not in RESULT_IS_CONTIGUOUS:
                self._changed.add(node)
                self._adapt(node)
            if node in self._turned or node in self._changed or self._reads_other_layout(node):
                self._shield_gradients(node)
            if node in self._program.restrided or node in self._turned:
                self._changed.add(node)
            if node in self._changed and self._is_pinned(node):
                self._pin(node)

    def _assigns(self, node: Node, source: Node) -> bool:
        return self._program.permissions.runs_eagerly and assigned_source(node) is source

    def _reads_other_layout(self, node: Node) -> bool:
        """Whether this is our norm, keeping an input's layout that PyTorch's would not."""
        source = value_of(input_of(node)) if name_of(node) == NORM else None
        return bool(source and source.order != known(node).order)

    def _is_one_of_many_clones(self, node: Node) -> bool:
        """Whether it is a clone that needs stock's strides, of a source better restored once."""
        source: Any = input_of(node) if name_of(node) == "clone" else None
        if not (value_of(node) and value_of(source) and known(source).order):
            return False
        return self._is_pinned(node) and sum(name_of(user) == "clone" for user in source.users) > 1

    def _turn(self, node: Node) -> None:
        name, order, source = name_of(node), channels_last(known(node).rank), input_of(node)
        if name == "contiguous":
            self._program.retarget(
                node, autograd_ops.reordered, source, order, self._order_now(source)
            )
        elif name == "clone":
            stock = known(node).order
            self._program.retarget(
                node, copies.cloned, source, stock if self._is_pinned(node) else order
            )
        elif name == "pad":
            self._program.retarget(node, copies.padded, *arguments_of(node, name).values())
        elif not self._join_frames(node):
            for input in activations_of(node):
                is_as_wanted = is_channels_last_in_stock(input) and input not in self._changed
                if input not in self._turned and not is_as_wanted:
                    node.replace_input_with(input, self._enter(input, node, order))
            if self._program.permissions.runs_eagerly and _is_large_doubling(node):
                options = bool(arguments_of(node, name)["align_corners"]), known(node).dtype
                self._program.retarget(node, doubling_ops.doubled, input_of(node), *options)
            elif name in (*POOLS, "interpolate"):
                self._resample(node)

    def _join_frames(self, node: Node) -> bool:
        given = arguments_of(node, "cat")
        dim = only_dimension(given.get("dim"), known(node).rank)
        tensors = given.get("input")
        if dim is None or known(node).rank != 5 or not isinstance(tensors, tuple | list):
            return False
        if not all(value_of(tensor) and known(tensor).rank == 5 for tensor in tensors):
            return False
        self._program.retarget(node, copies.joined, tensors, dim)
        return True

    def _resample(self, node: Node) -> None:
        source, value = input_of(node), known(node)
        if not value.is_static:
            growth = -(-value.elements // known(source).elements)
            limit = MOST_ELEMENTS // (growth + 1)
            safe = self._program.call(node, known(source), copies.contiguous_above, source, limit)
            self._changed.add(safe)
            node.replace_input_with(source, safe)
        given = arguments_of(node, "interpolate")
        if given and (value.rank == 5 or not value.requires_grad):
            self._program.retarget(node, copies.upsampled, given.pop("input"), **given)

    def _enter(self, node: Node, user: Node, order: Order) -> Node:
        entered = self._entered.get(node)
        if entered is None or not self._memory.can_move_read([node], entered, user):
            is_exposed = node in self._exposed_gradients and node not in self._changed
            arguments = (
                node,
                order,
                _gradient_order(node, user) if is_exposed else self._order_now(node),
            )
            entered = self._program.call(user, known(node), autograd_ops.reordered, *arguments)
            self._entered[node] = entered
            self._changed.add(entered)
            self._turned.add(entered)
        return entered

    def _restore(self, node: Node, user: Node, op: Any = autograd_ops.reordered) -> Node:
        if node not in self._restored:
            # Past a barrier, gradients might be off.
            place = node.next if self._memory.has_barrier(node, user) else user
            arguments = node, known(node).order, self._order_now(node)
            restored = self._program.call(place, known(node), op, *arguments)
            restored.meta["example_value"] = node.meta.get("example_value")
            self._restored[node] = restored
        return self._restored[node]

    def _is_pinned(self, node: Node) -> bool:
        """Whether all readers must share one tensor: it is written to, or seen from outside."""
        if node in self._free_outputs and not self._memory.is_written_after(node, node):
            return False
        return known(node).order is not None and not self._memory.is_private(node)

    def _pin(self, node: Node) -> None:
        users = readers(node)
        restored = self._restore(node, node.next, autograd_ops.handed_out)
        if known(node).requires_grad:
            self._exposed_gradients.add(restored)
        for user in users:
            user.replace_input_with(node, restored)

    def _order_now(self, node: Node) -> Order | None:
        """The node's present layout, if known. It is for its gradient, where a miss costs time."""
        if node in self._turned:
            return channels_last(known(node).rank)
        return None if node in self._changed else known(node).order

    def _adapt(self, node: Node) -> None:
        name = name_of(node)
        if node.op == "call_method" and name in _COPYING_FORM:
            node.target = _COPYING_FORM[name]
            node.kwargs = {"shape" if k == "size" else k: v for k, v in node.kwargs.items()}
        elif name == "stack" and (given := arguments_of(node, name)):
            dim = only_dimension(given["dim"], known(node).rank)
            if known(node).rank == 6 and dim is not None and dim >= 2:
                self._program.retarget(node, copies.stacked, given["input"], dim)
        elif name == "repeat_interleave":
            given = arguments_of(node, name)
            dim = only_dimension(given["dim"], known(node).rank)
            self._program.retarget(node, copies.repeated, given["input"], given["repeats"], dim)
        elif name in SHUFFLES:
            self._program.retarget(node, _SHUFFLES[name], *arguments_of(node, name).values())
        elif name == "pad" and arguments_of(node, name)["mode"] != "constant":
            source = input_of(node)
            dense = self._program.call(node, known(source), "contiguous", source)
            node.replace_input_with(source, dense)

    def _shield_gradients(self, node: Node) -> None:
        """Has a node that runs in another layout give stock's to the gradients that can show."""
        is_convolution = name_of(node) in CONVOLUTIONS
        if not known(node).requires_grad:
            return
        for input in node.all_input_nodes:
            if (
                input in self._changed
                or input not in self._exposed_gradients
                or not value_of(input)
            ):
                continue
            value, order = known(input), _gradient_order(input, node)
            contiguous = tuple(range(value.rank))
            if value.rank < 2 or (value.is_per_channel(known(node)) and not is_convolution):
                continue
            if node in self._turned and order == channels_last(value.rank):
                continue
            is_weight = is_convolution and input is not input_of(node)
            if not (is_weight and order == value.order == contiguous and value.rank in (4, 5)):
                shielded = self._program.call(
                    node, value, autograd_ops.with_gradient_in, input, order
                )
            elif (dtype := known(node).dtype) != value.dtype:
                op, cast = parameter_ops.channels_last_weight, value._replace(dtype=dtype)
                shielded = self._program.call(node, cast, op, input, dtype=dtype)
            else:
                self._program.mends_weight_gradient.add(node)
                continue
            node.replace_input_with(input, shielded)


def _is_large_doubling(node: Node) -> bool:
    given, value = arguments_of(node, "interpolate"), known(node)
    return (
        given.get("mode") == doubling_ops.MODES[value.rank]
        and is_everywhere(given["scale_factor"], 2)
        and not given["antialias"]
        and value.traced_elements >= launch.FEWEST_ELEMENTS
    )


def _gradient_order(input: Node, user: Node) -> Order:
    """The layout of the gradient that ``user`` gives to ``input`` in the stock model."""
    rank, result = known(input).rank, known(user)
    contiguous = tuple(range(rank))
    if known(input).order == contiguous and name_of(user) not in (NORM, *CONVOLUTIONS):
        return contiguous  # the other ops pass on whichever layout they get
    return result.order if result.order and result.rank == rank else contiguous

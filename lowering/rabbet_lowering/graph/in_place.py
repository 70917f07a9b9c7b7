"""Rewrites a state that a call changes only in part, so that the rest is never touched.

The state moves into a *buffer* of rows, which the session owns. An axis that grows comes first
there, so the state is always the buffer's first rows, and an append writes those that follow. Each
update becomes a scatter on the buffer, which the planner ties, and each reader gets a view of it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from mlir import ir

from rabbet_dialect import rabbet
from rabbet_dialect.module import entry_function, input_names, input_signature, output_names
from rabbet_dialect.types import element_type, shape_attr, tensor_type
from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.conditions import Condition
from rabbet_lowering.graph.node import VIEWS, Node, Shape
from rabbet_lowering.graph.simplify import Simplify
from rabbet_lowering.graph.specialize import symbols_in
from rabbet_lowering.module_state import states_of
from rabbet_lowering.passes import Pass, register
from rabbet_runtime.extent import Extent, product, symbol, symbols
from rabbet_runtime.program import HIDDEN

# Fewer elements than this take less time to copy than a launch does.
_WORTH_OVERWRITING = 1 << 13
_HALVES = ("float16", "bfloat16")


@register
@dataclass(frozen=True)
class UpdateStateInPlace(Pass):
    """Give a `buffer` to each state whose next value is the last one, appended or scattered to.

    With `half_cache`, float32 keys and values that only attention reads are kept as float16.
    """

    name: ClassVar[str] = "rabbet-update-state-in-place"
    half_cache: bool = False

    def run(self, module: ir.Module) -> None:
        states = [state for state in states_of(module) if state.buffer is None]
        if not states:
            return
        entry = _Entry(module)
        updates = {state: _Update.of(state, entry) for state in states}
        for state, update in updates.items():
            if update is not None:
                is_half = self.half_cache and update.is_float32_cache
                _Buffer(entry, update, "float16" if is_half else update.after.dtype).replace(state)
        entry.finish()
        Simplify().run(module)


class _Entry:
    """The entry function, while it gains arguments and results that only a session sees."""

    def __init__(self, module: ir.Module) -> None:
        self._module, self._function = module, entry_function(module)
        self.block = self._function.regions[0].blocks[0]
        self.terminator = self.block.operations[len(self.block.operations) - 1]
        self.stale_rows: dict[object, Node] = {}
        self.symbols = symbols_in(self._function.operation)
        self._inputs, self._outputs = input_names(self._function), output_names(self._function)
        self._own = len(self._inputs)
        self._is_random = input_signature(self._function).is_random
        required = [Condition.of(op) for op in self.block if isinstance(op, rabbet.RequireOp)]
        self._equal = [{each.lhs, each.rhs} for each in required if each.predicate == "eq"]
        self._added: list[ir.Value[Any]] = []
        self._fresh: dict[object, Extent] = {}

    def original(self, x: Node, is_narrowed: bool) -> Node:
        """What `x` is all that is made from, under other names for its extents or as a half."""
        while x.kind in ("slice", "cast") and x.input.only_user == x:
            pairs = zip(x.shape, x.input.shape, strict=True)
            if not all(a == b or {a, b} in self._equal for a, b in pairs):
                break
            if x.kind == "cast" and not (
                is_narrowed and x.input.dtype == "float32" and x.dtype in _HALVES
            ):
                break
            x, is_narrowed = x.input, is_narrowed and x.kind != "cast"
        return x

    def size_for(self, stem: str, key: object) -> Extent:
        """A new symbol for each `key`. States that are alike share one, and so share kernels."""
        while key not in self._fresh:
            if (name := f"{stem}{len(self._fresh)}") not in self.symbols:
                self._fresh[key] = symbol(name)
            stem += "_"
        return self._fresh[key]

    def add_argument(self, shape: Shape, dtype: str) -> tuple[Node, int]:
        """The argument, and its position once the random keys have moved behind it."""
        position = len(self._inputs) - self._is_random
        self._inputs.insert(position, f"{HIDDEN}{position}")
        type_ = tensor_type(shape, element_type(dtype))
        return Node(self.block.add_argument(type_, self._function.location)), position

    def add_state(self, argument: int, result: Node) -> None:
        rabbet.StateOp(argument, len(self._outputs), ip=ir.InsertionPoint(self._function))
        self._outputs.append(f"{HIDDEN}{argument}")
        self._added.append(result.value)

    def finish(self) -> None:
        if self._is_random:
            keys = self.block.arguments[self._own - 1]
            keys.replace_all_uses_with(self.block.add_argument(keys.type, keys.location))
            self.block.erase_argument(self._own - 1)
        results = [*self.terminator.operands, *self._added]
        with ir.InsertionPoint(self.terminator), self.terminator.location:
            ir.Operation.create("func.return", operands=results)
        self.terminator.erase()
        attributes = self._function.attributes
        signature = ir.FunctionType.get(self.block.arguments.types, [v.type for v in results])
        attributes["function_type"] = ir.TypeAttr.get(signature)
        for key, names in (("arg_attrs", self._inputs), ("res_attrs", self._outputs)):
            named = [ir.DictAttr.get({"rabbet.name": ir.StringAttr.get(name)}) for name in names]
            attributes[key] = ir.ArrayAttr.get(named)


@dataclass(frozen=True)
class _Update:
    """`before` becomes `after` by `steps`, of which each appends along `axis`, or scatters.

    A row is what lies behind the first `split` axes.
    """

    before: Node
    after: Node
    steps: list[Node]
    axis: int | None
    split: int

    @staticmethod
    def of(state: Any, entry: _Entry) -> _Update | None:
        given = Node(entry.block.arguments[state.input.value])
        after = Node(entry.terminator.operands[state.output.value])
        is_narrowed = after.kind == "cast" and after.dtype == "float32"  # by `precision`
        before = after = after.input if is_narrowed else after
        steps: list[Node] = []
        while before.kind == "scatter" or _appended_axis(before) is not None:
            steps.insert(0, before)
            before = before.input
        scatters = [x for x in steps if x.kind == "scatter"]
        axis, *others = {_appended_axis(x) for x in steps} - {None} or [None]
        is_fed = entry.original(before, is_narrowed) == given and (
            before.dtype in _HALVES or not is_narrowed
        )

        least = 0 if axis is None else axis + 1
        splits = {x.integer("batch_dims") + len(x.values) - 2 for x in scatters} or {least}
        is_small = isinstance(after.size, int) and after.size < _WORTH_OVERWRITING
        is_sized = all(symbols(extent) <= entry.symbols for extent in after.shape)
        has_rows = not others and len(splits) == 1 and min(splits) >= least
        if not is_fed or not is_sized or not has_rows or is_small:
            return None
        return _Update(before, after, steps, axis, splits.pop())

    @property
    def scatters(self) -> list[Node]:
        return [x for x in self.steps if x.kind == "scatter"]

    @property
    def is_float32_cache(self) -> bool:
        """Whether it grows, and is read only as the keys or values of attention."""
        if self.after.dtype != "float32" or self.axis is None:
            return False
        pending, is_attended = [self.before, *self.steps], False
        while pending:
            for use in pending.pop().value.uses:
                kind = use.owner.operation.name.removeprefix("rabbet.")
                if kind in VIEWS:
                    pending.append(Node(use.owner.result))
                elif kind == "attention" and use.operand_number in (1, 2):
                    is_attended = True
                elif kind != "func.return" and not any(use.owner == x.op for x in self.steps):
                    return False
        return is_attended and all(x.text("kind") == "set" for x in self.scatters)


def _appended_axis(x: Node) -> int | None:
    """The axis at whose end this op adds to its first operand."""
    if x.kind == "concat":
        return x.integer("axis")
    if x.kind != "pad" or any(x.integers("interior")) or any(n != 0 for n in x.extents("low")):
        return None
    axes = [axis for axis, amount in enumerate(x.extents("high")) if amount != 0]
    return axes[0] if len(axes) == 1 else None


class _Buffer:
    """Builds one state's buffer, its updates and its views."""

    def __init__(self, entry: _Entry, update: _Update, dtype: str) -> None:
        self._entry, self._update, self._dtype = entry, update, dtype
        before, after, axis = update.before, update.after, update.axis
        self._order = sorted(range(after.rank), key=lambda other: other != axis)
        self._width = product(after.shape[update.split :])
        rows = product(after.shape[: update.split])
        if axis is not None:
            key = before.shape, after.shape, dtype, update.split, bool(update.scatters)
            rows = entry.size_for("capacity", key)
        self._shape = rows, self._width
        self._changed: list[Node] = []

    def replace(self, state: Any) -> None:
        entry, update = self._entry, self._update
        buffer, position = entry.add_argument(self._shape, self._dtype)
        numbers = {"buffer": position} | ({} if update.axis is None else {"axis": update.axis})
        current = buffer
        if update.scatters:
            current, numbers["current"] = entry.add_argument(self._shape, self._dtype)
        versions = self._overwrite(buffer, current) if update.scatters else self._stepped(buffer)
        self._redirect_readers([current, *versions])

        entry.terminator.operands[state.output.value] = (versions or [buffer])[-1].value
        state.attributes["shape"] = shape_attr(update.after.shape)
        for name, number in numbers.items():
            state.attributes[name] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number)

    def _overwrite(self, buffer: Node, current: Node) -> list[Node]:
        """The buffer is one call behind. The rows that a call changes are a state too."""
        entry, update = self._entry, self._update
        places = (index for scatter in update.scatters for index in scatter.operands[2:])
        steps = ((step.kind == "scatter", step.shape, len(step.values)) for step in update.steps)
        key = update.before.shape, update.split, *steps, *places
        if is_new := key not in entry.stale_rows:
            shape = (entry.size_for("changed", key),)
            entry.stale_rows[key], position = entry.add_argument(shape, "int64")

        b, stale = Builder(update.steps[0].op), entry.stale_rows[key]
        fresh = b.create(rabbet.GatherOp, current, [stale], batch_dims=0)
        buffer = b.create(rabbet.ScatterOp, buffer, fresh, [stale], batch_dims=0, kind="set")
        versions = self._stepped(buffer)
        if is_new:
            b = Builder(entry.terminator)
            entry.add_state(position, b.concat([b.reshape(x, [x.size]) for x in self._changed], 0))
        return versions

    def _stepped(self, buffer: Node) -> list[Node]:
        """The buffer after each step."""
        return [
            buffer := (self._scatter if step.kind == "scatter" else self._append)(buffer, step)
            for step in self._update.steps
        ]

    def _redirect_readers(self, versions: list[Node]) -> None:
        """Each reader gets a view of its own, since one that entered a region would be copied."""
        update = self._update
        for x, buffer in zip([update.before, *update.steps], versions, strict=True):
            for op, position in [(use.owner, use.operand_number) for use in x.value.uses]:
                if not update.scatters:  # Appends keep the old rows, so the old buffers can go.
                    buffer = versions[sum(self._precedes(v, op.operation) for v in versions[1:])]
                b = Builder(op)
                op.operands[position] = b.cast(self._view(b, buffer, x.shape), x.dtype).value

    def _precedes(self, x: Node, op: Any) -> bool:
        while op.block != self._entry.block:
            op = op.parent
        return bool(x.op.operation.is_before_in_block(op))

    def _view(self, b: Builder, buffer: Node, shape: Shape) -> Node:
        """The state of that shape. `buffer` may also have one element for each row."""
        order = self._order[: len(shape)]
        used = b.slice_axis(buffer, 0, 0, product(shape[: self._update.split]))
        stored = b.reshape(used, [shape[axis] for axis in order])
        return b.transpose(stored, [order.index(axis) for axis in range(len(shape))])

    def _numbers(self, b: Builder, count: Extent) -> Node:
        return b.create(rabbet.IotaOp, size=count, dtype=element_type("int64"))

    def _append(self, buffer: Node, append: Node) -> Node:
        axis, split, before = self._order[0], self._update.split, append.input
        b, pieces = Builder(append.op), append.operands[1:]
        if append.kind == "pad":
            shape = list(append.shape)
            shape[axis] -= before.shape[axis]
            pieces = [b.broadcast(pieces[0], shape)]
        added = b.transpose(b.concat(pieces, axis), self._order)
        count, start = product(added.shape[:split]), product(before.shape[:split])
        offset = b.broadcast(b.create(rabbet.ExtentOp, value=start), [count])
        rows = b.reshape(b.apply("add", self._numbers(b, count), offset), added.shape[:split])
        return self._write(b, buffer, rows, added, kind="set", disjoint=True)

    def _scatter(self, buffer: Node, scatter: Node) -> Node:
        b, (_, updates, *indices) = Builder(scatter.op), scatter.operands
        shape = scatter.shape[: self._update.split]
        numbers = self._view(b, self._numbers(b, product(shape)), shape)
        rows = b.create(rabbet.GatherOp, numbers, indices, batch_dims=scatter.integer("batch_dims"))
        return self._write(b, buffer, rows, updates, kind=scatter.text("kind"))

    def _write(self, b: Builder, buffer: Node, rows: Node, values: Node, **options: Any) -> Node:
        self._changed.append(rows)
        values = b.cast(b.reshape(values, (*rows.shape, self._width)), self._dtype)
        return b.create(rabbet.ScatterOp, buffer, values, [rows], batch_dims=0, **options)

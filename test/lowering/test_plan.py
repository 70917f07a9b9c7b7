"""The planner, on emitted modules that are written as text."""

import gc
import random
import weakref
from collections import Counter

import numpy as np
import pytest
from mlir import ir

from rabbet_dialect import create_context
from rabbet_lowering.plan import PlanBuffers, build_program
from rabbet_runtime.extent import evaluate, parse, symbols
from rabbet_runtime.program import (
    Branch,
    CheckIndex,
    Copy,
    CudaCode,
    Kernel,
    Launch,
    Loop,
    ReadExtent,
    Require,
    TensorMap,
    TensorSpec,
    walk,
)

T, BIG, FLAG, INT = "tensor<100xi64>", "tensor<9000xi64>", "tensor<i1>", "tensor<i64>"
N, M, N2 = (f"tensor<?xi64, #rabbet.shape<[{extent}]>>" for extent in ("n", "m", "2 * n + 1"))
EMITTED = "grid = #rabbet.shape<[1]>, extents = #rabbet.shape<[]>, scratch = #rabbet.extent<0>"


def declare(name, operands, result):
    attributes = EMITTED + (", tied = array<i64: 0>" if name.startswith("tied") else "")
    return f"rabbet.kernel @{name}({', '.join(operands)}) -> {result} attributes {{{attributes}}}"


DECLARATIONS = "\n".join(
    [
        declare("f", [T], T),
        declare("tied", [T, T], T),
        declare("g", [T, T], T),
        declare("test", [T], FLAG),
        declare("count", [T], INT),
    ]
)
F, G = f": ({T}) -> {T}", f": ({T}, {T}) -> {T}"


def plan(text, context=None):
    with context or create_context(), ir.Location.unknown():
        module = ir.Module.parse(text + DECLARATIONS)
        PlanBuffers().run(module)
        module.operation.verify()
        return build_program(module, CudaCode("sm_80", ""))


def copies(program):
    found = [step for step in walk(program.plan) if isinstance(step, Copy)]
    return [(program.buffers[c.source].space, program.buffers[c.destination].space) for c in found]


def chain(length):
    calls = "\n".join(f"%v{i + 1} = rabbet.launch @f(%v{i}) {F}" for i in range(length))
    return f"func.func @main(%v0: {T}) -> {T} {{ {calls} \n return %v{length} : {T} }}"


def test_a_chain_alternates_between_two_slots_and_ends_in_the_output():
    program = plan(chain(5))
    places = [program.buffers[launch.results[0]] for launch in program.plan]
    assert [(place.space, place.index) for place in places] == [
        *[("arena", index) for index in (0, 1, 0, 1)],
        ("output", 0),
    ]
    assert [slot.sizes for slot in program.slots] == [(800,), (800,)]


def test_the_most_recently_freed_slot_is_taken():
    program = plan(f"""func.func @main(%x: {T}) -> {T} {{
        %a = rabbet.launch @f(%x) {F}
        %b = rabbet.launch @f(%x) {F}
        %c = rabbet.launch @f(%b) {F}
        %d = rabbet.launch @g(%a, %c) {G}
        %e = rabbet.launch @g(%c, %d) {G}
        %f = rabbet.launch @f(%e) {F}
        %g = rabbet.launch @f(%f) {F}
        %h = rabbet.launch @f(%g) {F}
        return %h : {T} }}""")
    slots = [program.buffers[launch.results[0]].index for launch in program.plan[:-1]]
    assert slots[6] == slots[4]


def test_an_output_that_is_an_input_a_constant_or_repeated_is_copied():
    program = plan(f"""func.func @main(%x: {T}) -> ({T}, {T}, {T}, {T}) {{
        %c = arith.constant dense<7> : {T}
        %y = rabbet.launch @f(%x) {F}
        return %x, %c, %y, %y : {T}, {T}, {T}, {T} }}""")
    assert copies(program) == [("input", "output"), ("weight", "output"), ("output", "output")]
    assert program.slots == ()


def test_equal_weights_are_stored_once_and_unused_ones_not_at_all():
    program = plan(f"""func.func @main() -> {T} {{
        %a = arith.constant dense<7> : {T}
        %b = arith.constant dense<7> : {T}
        %unused = arith.constant dense<8> : {T}
        %y = rabbet.launch @g(%a, %b) {G}
        return %y : {T} }}""")
    (weight,) = program.weights
    assert weight.view(np.int64).tolist() == [7] * 100
    assert weight.ctypes.data % 64 == 0


def test_a_program_does_not_keep_its_context():
    context = create_context()
    text = f"""func.func @main() -> {T} {{
        %a = arith.constant dense<{list(range(100))}> : {T}
        return %a : {T} }}"""
    program = plan(text, context)
    alive = weakref.ref(context)
    del context
    gc.collect()
    assert alive() is None
    assert program.weights[0].view(np.int64).tolist() == list(range(100))


def test_a_constant_is_stored_once_for_each_layout_that_kernels_ask_for():
    matrix = np.arange(6, dtype=np.int64).reshape(2, 3)
    text = f"""
    !m = tensor<2x3xi64>
    rabbet.kernel @k(!m, !m) -> !m attributes {{{EMITTED}, constants = array<i64: 1>,
        packings = {{arg1 = #rabbet.packing<start = 0, shape = [2, 3], strides = [3, 1], outer = 0,
                                            panel = 2, group = 1, winograd = 0>}}}}
    func.func @main() -> !m {{
        %c = arith.constant dense<{matrix.tolist()}> : !m
        %0 = rabbet.launch @k(%c, %c) : (!m, !m) -> !m
        %1 = rabbet.launch @k(%0, %c) : (!m, !m) -> !m
        return %1 : !m
    }}"""
    weights = plan(text).weights
    stored = [weight.view(np.int64).tolist() for weight in weights]
    assert stored == [[0, 1, 2, 3, 4, 5], [0, 1, 3, 4, 2, 0, 5, 0]]
    assert not any(weight.ctypes.data % 64 or weight.flags.writeable for weight in weights)


def loop(body, yielded):
    return f"""func.func @main(%x: {T}) -> ({T}, {T}) {{
        %a0 = rabbet.launch @f(%x) {F}
        %b0 = rabbet.launch @f(%x) {F}
        %r:2 = scf.while (%a1 = %a0, %b1 = %b0) : ({T}, {T}) -> ({T}, {T}) {{
          %flag = rabbet.launch @test(%a1) : ({T}) -> {FLAG}
          %go = tensor.extract %flag[] : {FLAG}
          scf.condition(%go) %a1, %b1 : {T}, {T}
        }} do {{ ^body(%a: {T}, %b: {T}):
          {body}
          scf.yield {yielded} : {T}, {T}
        }}
        return %r#0, %r#1 : {T}, {T} }}"""


@pytest.mark.parametrize(
    ("body", "yielded", "count"),
    [
        ("", "%a, %b", 0),
        (f"%t = rabbet.launch @f(%a) {F} %u = rabbet.launch @f(%t) {F}", "%u, %b", 0),
        (f"%t = rabbet.launch @f(%a) {F}", "%t, %b", 1),  # a result never aliases an operand
        (f"%t = rabbet.launch @g(%a, %b) {G}", "%b, %t", 2),
        ("", "%b, %a", 3),
    ],
)
def test_a_loop_copies_only_what_it_must(body, yielded, count):
    assert len(copies(plan(loop(body, yielded)))) == count


@pytest.mark.parametrize(
    ("operands", "later", "count"),
    [
        ("%a, %x", "%x", 0),
        ("%x, %a", "%x", 1),  # an input is never written
        ("%a, %x", "%a", 1),
        ("%a, %a", "%x", 1),
    ],
)
def test_a_tied_operand_is_copied_only_if_it_is_still_needed(operands, later, count):
    program = plan(f"""func.func @main(%x: {T}) -> {T} {{
        %a = rabbet.launch @f(%x) {F}
        %b = rabbet.launch @tied({operands}) {{tied = array<i64: 0>}} {G}
        %c = rabbet.launch @g(%b, {later}) {G}
        return %c : {T} }}""")
    tied = program.launches[1]
    assert tied.results[0] == tied.operands[0] != tied.operands[1]
    assert len(copies(program)) == count


@pytest.mark.parametrize(("later", "count"), [("%r", 0), ("%b", 3)])
def test_a_loop_updates_what_it_carries_in_place_even_in_one_arm_of_a_branch(later, count):
    program = plan(f"""func.func @main(%x: {T}) -> {T} {{
        %first = rabbet.launch @f(%x) {F}
        %last = scf.while (%a = %first) : ({T}) -> {T} {{
          %flag = rabbet.launch @test(%a) : ({T}) -> {FLAG}
          %bit = tensor.extract %flag[] : {FLAG}
          scf.condition(%bit) %a : {T}
        }} do {{ ^body(%b: {T}):
          %flag = rabbet.launch @test(%b) : ({T}) -> {FLAG}
          %bit = tensor.extract %flag[] : {FLAG}
          %r = scf.if %bit -> {T} {{
            %c = rabbet.launch @tied(%b, %x) {{tied = array<i64: 0>}} {G}
            scf.yield %c : {T}
          }} else {{
            scf.yield %b : {T}
          }}
          %read = rabbet.launch @test({later}) : ({T}) -> {FLAG}
          scf.yield %r : {T}
        }}
        return %last : {T} }}""")
    assert len(copies(program)) == count


def test_a_check_names_the_inputs_that_reach_it_even_in_a_later_iteration():
    program = plan(f"""func.func @main(%x: {T} {{rabbet.name = "ids"}},
        %y: {T} {{rabbet.name = "other"}}, %z: {T} {{rabbet.name = "step"}}) -> {T} {{
        %r = scf.while (%a = %x) : ({T}) -> {T} {{
          %worst = rabbet.launch @count(%a) : ({T}) -> {INT}
          "rabbet.check_index"(%worst) {{bound = #rabbet.extent<9>}} : ({INT}) -> () loc("gather")
          %flag = rabbet.launch @test(%y) : ({T}) -> {FLAG}
          %go = tensor.extract %flag[] : {FLAG}
          scf.condition(%go) %a : {T}
        }} do {{ ^body(%b: {T}):
          %next = rabbet.launch @g(%b, %z) {G}
          scf.yield %next : {T}
        }}
        return %r : {T} }}""")
    (check,) = [step for step in walk(program.plan) if isinstance(step, CheckIndex)]
    assert (check.bound, check.inputs, check.sources) == (9, ("ids", "step"), ("gather",))


def test_a_launch_carries_what_its_declaration_and_location_say():
    program = plan(f"""
        rabbet.kernel @k({N}) -> {N} attributes {{
          grid = #rabbet.shape<[(n + 7) floordiv 8, 2]>, flush_denormals, threads = 128,
          extents = #rabbet.shape<[n]>, scratch = #rabbet.extent<4096>,
          flops = #rabbet.extent<2 * n>, persistent,
          tensor_maps = [#rabbet.tensor_map<buffer = 0, dtype = "float16", box = [64, 8],
            dims = #rabbet.shape<[64, n]>, strides = #rabbet.shape<[128]>, swizzle = 128>]}}
        func.func @main(%x: {N} {{rabbet.name = "x"}}) -> ({N} {{rabbet.name = "y"}}) {{
          "rabbet.require"() {{lhs = #rabbet.extent<n>, rhs = #rabbet.extent<512>,
            predicate = "le", message = "too long"}} : () -> () loc(unknown)
          %y = rabbet.launch @k(%x) : ({N}) -> {N}
            loc(fused["/layer/Add", "net.py":12:3, "/layer/Add"])
          return %y : {N} }}""")
    n = parse("n")
    assert program.inputs == (TensorSpec("x", "int64", (n,)),)
    assert program.outputs == (TensorSpec("y", "int64", (n,)),)
    assert program.kernels == (Kernel("k", (128, 1, 1), flush_denormals=True),)
    maps = (TensorMap(0, "float16", (64, n), (128,), (64, 8), 128),)
    grid, sources = ((n + 7) // 8, 2, 1), ("/layer/Add", "net.py:12")
    assert program.plan == (
        Require(n, "le", 512, "too long"),
        Launch(0, (0,), (1,), grid, (n,), 4096, maps, 2 * n, sources, True, extents_in_memory=True),
    )


@pytest.mark.slow
def test_a_hundred_thousand_launches():
    program = plan(chain(100_000))
    assert (len(program.plan), len(program.slots)) == (100_000, 2)


# Random programs. A tensor is one integer, and a kernel is a hash of its operands. The generator
# gives each piece of text a Python meaning, which the plan must reproduce in its shared memory.

KERNELS = {
    "mix": lambda *values: hash(values) % 1_000_003,
    "tied": lambda *values: hash(values) % 1_000_033,
    "odd": lambda value: value % 2,
    "zero": lambda: 0,
    "next": lambda value: value + 1,
    "again": lambda value: value < 3,
}


class RandomFunction:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.types, self.declared, self.lines, self.symbols = {}, {}, [], 0
        self.inputs = [self.value(type) for type in (T, T, N)]
        scope, self.actions = list(self.inputs), []
        self.block(scope, self.actions, depth=0)
        self.outputs = [self.pick(scope) for _ in range(self.random.randint(1, 4))]

    def text(self):
        arguments = ", ".join(f"{value}: {self.types[value]}" for value in self.inputs)
        head = f"func.func @main({arguments}) -> ({self.types_of(self.outputs)}) {{"
        declarations = [declare(name, *types) for (_, *types), name in self.declared.items()]
        return "\n".join([head, *self.lines, f"return {self.list(self.outputs)} }}", *declarations])

    def expected(self):
        values = {value: number for number, value in enumerate(self.inputs)}
        perform(self.actions, values)
        return [values[value] for value in self.outputs]

    def value(self, type):
        self.types[name := f"%v{len(self.types)}"] = type
        return name

    def pick(self, scope, type=None):
        values = [value for value in scope if type in (None, self.types[value])]
        return self.random.choice(values[-3:] if self.random.random() < 0.7 else values)

    def types_of(self, values):
        return ", ".join(self.types[value] for value in values)

    def list(self, values):
        return f"{', '.join(values)} : {self.types_of(values)}"

    def call(self, kernel, operands, type, actions):
        key = (kernel, tuple(self.types[value] for value in operands), type)
        name, result = (
            self.declared.setdefault(key, f"{kernel}_{len(self.types)}"),
            self.value(type),
        )
        signature = f"({self.types_of(operands)}) -> {type}"
        tied = "{tied = array<i64: 0>}" if kernel == "tied" else ""
        launch = f"rabbet.launch @{name}({', '.join(operands)}) {tied}"
        self.lines.append(f"{result} = {launch} : {signature}")
        actions.append(lambda v: v.update({result: KERNELS[kernel](*map(v.get, operands))}))
        return result

    def predicate(self, kernel, operand, actions):
        flag = self.call(kernel, [operand], FLAG, actions)
        self.lines.append(f"{flag}_bit = tensor.extract {flag}[] : {FLAG}")
        return flag

    def block(self, scope, actions, depth):
        for _ in range(self.random.randint(0, 9 - 2 * depth)):
            kinds = [self.compute] * 6 + [self.bind] + [self.branch, self.loop] * (depth < 3)
            scope += self.random.choice(kinds)(scope, actions, depth)

    def compute(self, scope, actions, depth):
        type = self.random.choice([T, T, BIG, N2, self.types[self.pick(scope)]])
        operands = [self.pick(scope) for _ in range(self.random.randint(1, 2))]
        if self.random.random() < 0.3:
            return [self.call("tied", operands, self.types[operands[0]], actions)]
        return [self.call("mix", operands, type, actions)]

    def bind(self, scope, actions, depth):
        size, self.symbols = self.call("mix", [self.pick(scope)], INT, actions), self.symbols + 1
        self.lines.append(f'"rabbet.bind"({size}) {{symbol = "m{self.symbols}"}} : ({INT}) -> ()')
        return [self.call("mix", [size], M.replace("[m]", f"[m{self.symbols} + n]"), actions)]

    def branch(self, scope, actions, depth):
        flag = self.predicate("odd", self.pick(scope), actions)
        types = [self.types[self.pick(scope)] for _ in range(self.random.randint(1, 3))]
        results, arms = [self.value(type) for type in types], []
        self.lines.append(f"{', '.join(results)} = scf.if {flag}_bit -> ({', '.join(types)}) {{")
        for closing in ("} else {", "}"):
            inner, arm = list(scope), []
            self.block(inner, arm, depth + 1)
            yielded = [self.pick(inner, type) for type in types]
            self.lines.append(f"scf.yield {self.list(yielded)} {closing}")
            arms.append([*arm, assign(results, yielded)])
        actions.append(lambda v: perform(arms[0 if v[flag] else 1], v))
        return results

    def loop(self, scope, actions, depth):
        inits = [self.call("zero", [], INT, actions)]
        inits += [self.pick(scope) for _ in range(self.random.randint(1, 4))]
        state, arguments, results = ([self.value(self.types[v]) for v in inits] for _ in range(3))
        types = self.types_of(inits)
        pairs = ", ".join(f"{s} = {init}" for s, init in zip(state, inits, strict=True))
        self.lines.append(f"{', '.join(results)} = scf.while ({pairs}) : ({types}) -> ({types}) {{")

        inner, condition = scope + state[1:], []
        self.block(inner, condition, depth + 2)
        flag = self.predicate("again", state[0], condition)
        forwarded = state[:1] + [self.pick(inner, self.types[v]) for v in state[1:]]
        forwarded = self.random.choice([state, forwarded])
        typed = ", ".join(f"{value}: {self.types[value]}" for value in arguments)
        self.lines.append(f"scf.condition({flag}_bit) {self.list(forwarded)} }} do {{ ^b({typed}):")

        inner, body = scope + arguments[1:], [assign(arguments, forwarded)]
        self.block(inner, body, depth + 1)
        yielded = [self.call("next", arguments[:1], INT, body)]
        yielded += [self.pick(inner, self.types[value]) for value in state[1:]]
        self.lines.append(f"scf.yield {self.list(yielded)} }}")

        def iterate(values):
            while perform(condition, values) or values[flag]:
                perform([*body, assign(state, yielded)], values)

        actions += [assign(state, inits), iterate, assign(results, forwarded)]
        return results[1:]


def assign(targets, sources):
    return lambda values: values.update(zip(targets, [values[s] for s in sources], strict=True))


def perform(actions, values):
    for action in actions:
        action(values)


class PlanInterpreter:
    """Keeps one value in each slot, and fails on reading a buffer whose slot has been reused."""

    def __init__(self, program):
        self.program, self.bound = program, {"n": 5}
        self.memory = {
            (buffer.space, buffer.index): (number, buffer.index)
            for number, buffer in enumerate(program.buffers)
            if buffer.space == "input"
        }

    def place(self, number):
        return self.program.buffers[number].space, self.program.buffers[number].index

    def read(self, number):
        writer, value = self.memory[self.place(number)]
        assert writer == number
        return value

    def write(self, number, value, reading):
        buffer = self.program.buffers[number]
        assert buffer.space != "input" and self.place(number) not in map(self.place, reading)
        if buffer.space == "arena":
            room = max(evaluate(s, self.bound) for s in self.program.slots[buffer.index].sizes)
            assert evaluate(buffer.size, self.bound) <= room
        self.memory[self.place(number)] = (number, value)

    def run(self, steps):
        for step in steps:
            match step:
                case Launch(kernel, operands, (result,)):
                    kind = self.program.kernels[kernel].name.split("_")[0]
                    assert (result == operands[0]) if kind == "tied" else result not in operands
                    others = operands[1:] if kind == "tied" else operands
                    self.write(result, KERNELS[kind](*map(self.read, operands)), others)
                case Copy(source, destination):
                    self.write(destination, self.read(source), [source])
                case Branch(predicate, then_steps, else_steps):
                    self.run(then_steps if self.read(predicate) else else_steps)
                case Loop(condition, predicate, body):
                    while self.run(condition) or self.read(predicate):
                        self.run(body)
                case ReadExtent(buffer, symbol):
                    self.bound[symbol] = self.read(buffer) % 2000
                    for index, slot in enumerate(self.program.slots):
                        if any(symbol in symbols(size) for size in slot.sizes):
                            self.memory.pop(("arena", index), None)


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 1000), marks=pytest.mark.slow)]
)
def test_random_programs_mean_the_same_in_shared_memory(seeds):
    kinds = Counter()
    for seed in seeds:
        function = RandomFunction(seed)
        interpreter = PlanInterpreter(program := plan(function.text()))
        interpreter.run(program.plan)
        outputs = [interpreter.memory["output", i][1] for i in range(len(program.outputs))]
        assert outputs == function.expected(), f"seed {seed}"
        kinds.update(type(step) for step in walk(program.plan))
    assert min(kinds[kind] for kind in (Branch, Loop, Copy, ReadExtent)) > 50

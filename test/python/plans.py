"""What the tests of in-place updates read from a compiled plan."""

import rabbet
from rabbet._driver.model import general_program
from rabbet_runtime.extent import symbols
from rabbet_runtime.program import Copy, Launch, Loop, walk


def program_of(source, target):
    return general_program(rabbet.compile(source, **target))


def steps_in_loops(program):
    """Those of the loops that hold no other loop."""
    loops = [step for step in walk(program.plan) if isinstance(step, Loop)]
    inner = [list(walk(loop.condition + loop.body)) for loop in loops]
    return [s for steps in inner if not any(isinstance(s, Loop) for s in steps) for s in steps]


def rewrites(program, steps, is_large):
    """The steps that write a whole buffer of a shape that `is_large`, and not in place."""

    def place(number):
        return program.buffers[number].space, program.buffers[number].index

    def written(step):
        if isinstance(step, Launch):
            return [r for r in step.results if place(r) not in map(place, step.operands)]
        return [step.destination] if isinstance(step, Copy) else []

    return [s for s in steps if any(is_large(program.buffers[b].shape) for b in written(s))]


def is_free(shape):
    return any(symbols(extent) for extent in shape)

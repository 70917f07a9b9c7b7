"""Packs a case of operations. Its reference is computed where it runs."""

import formats

import rabbet
from packing import on_rabbet
from packing.programs import compile_program


def graph_of(case):
    with rabbet.Graph() as graph:
        weights = [graph.constant(weight.astype(case.dtype)) for weight in case.weights]
        inputs = [
            graph.input(f"input{position}", spec.shape, spec.dtype or case.dtype)
            for position, spec in enumerate(case.inputs)
        ]
        outputs = formats.as_tuple(case.forward(on_rabbet, *weights, *inputs))
        for position, output in enumerate(outputs):
            graph.output(f"output{position}", output)
    return graph


def precision_of(case):
    """Halves are in the graph's own types."""
    return "tf32" if case.precision == "tf32" else "float32"


def pack(kits, case):
    graph, precision = graph_of(case), precision_of(case)
    for kit in kits:
        program = compile_program(graph, kit.arch, precision=precision)
        kit.write_program(case.name, program, {weight.deviation for weight in case.weights})

"""Times a kernel with every candidate tile. `fit.py` fits the cost model to these rows."""

import formats
import timing
from cases import CASES


def time_tiles(kit, name):
    """The peer is the fastest candidate, and "rabbet" is what the compiler chooses by itself."""
    case, record = CASES[name], kit.record(f"{name}.tiles")[kit.arch]
    timing.configure(kit, case.precision)
    ((inputs, (expected,)),) = case.checked_calls(kit)
    graphs = {
        label: timing.RabbetGraph(kit.program(f"{name}.{label}"), kit.driver(), inputs)
        for label in ("chosen", *record["candidates"], *record.get("variants", ()))
    }
    seconds, verdicts = timing.race(graphs), {}
    for label, graph in graphs.items():
        error = formats.relative_error(graph.result(), expected)
        verdicts[label] = formats.judged(error, case.tolerance)
        graph.close()

    for label, candidate in record["candidates"].items():
        candidate |= {"seconds": seconds[label]} | verdicts[label]
    best = min(record["candidates"], key=seconds.get)
    row = record | {"seconds": {"rabbet": seconds["chosen"], "peer": seconds[best]}, "peer": best}
    if "variants" in record:
        row["variants"] = {label: seconds[label] for label in record["variants"]}
    wrong = [label for label, verdict in verdicts.items() if "failure" in verdict]
    return row | {"failure": f"wrong values from {', '.join(wrong)}"} if wrong else row

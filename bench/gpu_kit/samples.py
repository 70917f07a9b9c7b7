"""Small programs from the op tests and the fuzzer: where do the device and the simulator disagree?

Packing recorded what the simulator computes, what is expected, and how far from that each element
may be. Other bits than the simulator's are reported. They fail only if they are also too far.
"""

import formats
import numpy as np

import rabbet_runtime


def check(kit, name):
    record, model = kit.record(name), kit.load(kit.program(name))
    differences = []
    for number, call in enumerate(record["calls"]):
        try:
            outputs = model.run(call["inputs"])
        except rabbet_runtime.InputError as error:
            if call["outputs"] is None:
                continue
            return {"failure": f"call {number} is refused: {error}", "source": record["source"]}
        if call["outputs"] is None:
            return {"failure": f"call {number} is not refused", "source": record["source"]}
        for key, output in call["outputs"].items():
            if found := difference(outputs[key], output["simulated"][kit.arch], output):
                differences.append({"call": number, "output": key} | found)
    if not differences:
        return {}
    row = {"differences": differences, "source": record["source"]}
    wrong = sum(found["wrong"] for found in differences)
    return row | {"failure": f"{wrong} wrong values"} if wrong else row


def difference(result, simulated, output):
    """How `result` departs from `simulated`, with an example; None if it does not."""
    if result.shape != simulated.shape:
        return {"count": simulated.size, "wrong": max(simulated.size, 1), "shape": result.shape}
    dtype, slack = output["dtype"], output["slack"].ravel()
    result, simulated, expected = (x.ravel() for x in (result, simulated, output["expected"]))
    differs = result.view(f"u{result.itemsize}") != simulated.view(f"u{result.itemsize}")
    is_near = np.isinf(slack) | (result == expected)
    if "float" in dtype:
        result, simulated, expected = map(as_float64, (result, simulated, expected))
        differs &= ~(np.isnan(result) & np.isnan(simulated))
        with np.errstate(all="ignore"):
            is_near |= (abs(result - expected) <= slack) | (np.isnan(result) & np.isnan(expected))
    if not differs.any():
        return None
    is_wrong = differs & ~is_near
    at = int(np.argmax(is_wrong if is_wrong.any() else differs))
    shown = {"device": result[at], "simulator": simulated[at], "expected": expected[at]}
    counts = {"count": int(differs.sum()), "wrong": int(is_wrong.sum()), "at": at}
    return counts | {key: value.item() for key, value in shown.items()}


def as_float64(array):
    return (formats.widen(array) if array.itemsize == 2 else array).astype(np.float64)

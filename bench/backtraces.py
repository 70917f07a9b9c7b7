"""What it costs to raise and catch a refusal, at the top of the stack and 200 frames down.

"lazy" is Rabbet as it is. "eager" also turns the backtrace into text, as an error that formatted
it when raised would. The target is a lazy cost 200 frames down of at most twice that at the top.
"""

import sys
import timeit

import rabbet

DEPTH = 200
TARGET = 2.0


def refuse(x, is_eager):
    try:
        x @ x
    except rabbet.ShapeError as error:
        if is_eager:
            str(error)


def microseconds(x, is_eager, depth):
    if depth:
        return microseconds(x, is_eager, depth - 1)
    return timeit.timeit(lambda: refuse(x, is_eager), number=100) / 100 * 1e6


def main():
    x = rabbet.Graph().input("x", (2, 3))
    print(f"{'':8}{'top (µs)':>10}{f'{DEPTH} deep (µs)':>16}{'ratio':>8}")
    ratios = {}
    for name in ("lazy", "eager"):
        # The two depths take turns, so that a busy machine slows both alike.
        rounds = [[microseconds(x, name == "eager", d) for d in (0, DEPTH)] for _ in range(50)]
        top, deep = map(min, zip(*rounds, strict=True))
        ratios[name] = deep / top
        print(f"{name:8}{top:10.1f}{deep:16.1f}{ratios[name]:8.2f}")
    return 0 if ratios["lazy"] <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())

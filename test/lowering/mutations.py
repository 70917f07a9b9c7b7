"""Seeded edits to the text of a phase. Each takes a text and gives another, or None."""

import re

FAMILIES = [
    [form.format(name) for name in names.split()]
    for form, names in (
        ("arith.{}", "addf subf mulf divf maximumf minimumf maxnumf"),
        ("arith.{}", "addi subi muli andi ori xori maxsi minsi maxui minui divsi remui shrsi"),
        ("arith.{}", "extsi extui"),
        ("arith.{}", "sitofp uitofp"),
        ("{}", "arith.negf math.exp math.tanh math.absf math.sqrt math.rsqrt math.ceil math.erf"),
        ("rabbet.{}", "add sub mul div max min"),
        ("rabbet.{}", "neg abs exp tanh floor"),
        (" {},", "eq ne slt sle sgt sge ult uge"),
        (" {},", "oeq ogt oge olt ole une ugt"),
        ('"{}"', "sum prod max min"),
        ('"{}"', "eq ne lt le gt ge"),
        ('"{}"', "parallel reduction"),
        ("= {}", "true false"),
    )
]
NEIGHBOURS = {word: family for family in FAMILIES for word in family}
WORD = "|".join(re.escape(word) + r"\b" * word[-1].isalpha() for word in NEIGHBOURS)
NAME = r"%[\w#-]+"


def pick(rng, items):
    return items[rng.integers(len(items))]


def edit(rng, text, pattern, change):
    """Replace one match of `pattern` by `change(match)`."""
    matches = list(re.finditer(pattern, text))
    if not matches:
        return None
    match = pick(rng, matches)
    return text[: match.start()] + change(match) + text[match.end() :]


def other_word(rng, text):
    """Another op, predicate, kind or flag."""
    return edit(rng, text, WORD, lambda match: pick(rng, NEIGHBOURS[match[0]]))


def swapped_operands(rng, text):
    return edit(rng, text, rf"({NAME}), ({NAME})(?=[ ,)])", lambda m: f"{m[2]}, {m[1]}")


def other_scalar(rng, text):
    """In a body, a use of another value of the same type, such as the result's old one."""

    def change(match):
        earlier = text[text.rfind("^bb0", 0, match.start()) : match.start()]
        type_ = re.match(r".*?: (\w+)", text[match.end() :])
        names = re.findall(
            rf"({NAME})(?: = arith\.[^c].*| = math.*| = arith.co.*)? ?: (\w+)", earlier
        )
        return pick(rng, [n for n, t in names if type_ and t == type_[1]] or [match[0]])

    lines = r"(?:(?<=linalg\.yield )|(?<=[fi] )|(?<=\w, ))" + NAME + r"(?=(?:, %\S+)* : [fi]\w+\n)"
    return edit(rng, text, lines, change)


def other_initial_value(rng, text):
    """A result that starts as another tensor of its type."""

    def change(match):
        earlier = text[text.rfind("\n", 0, text.rfind(" @", 0, match.start())) : match.start()]
        type_ = re.escape(match[2])
        found = re.findall(rf"(%arg\d+): {type_}|(%\w+) = (?:tensor|arith).* {type_}\n", earlier)
        return f"outs({pick(rng, [a or b for a, b in found] or [match[1]])} : {match[2]})"

    return edit(rng, text, rf"outs\(({NAME}) : (tensor<.*?>+)\)(?= +(?:attrs|\{{))", change)


def other_constant(rng, text):
    def change(match):
        if match[3].startswith(("f", "bf")):
            return f"{match[1]}{pick(rng, ['7.0', '-1.5', '1.0', '0.0', '0.25'])} : {match[3]}"
        nearby = int(match[2]) + pick(rng, [-2, -1, 1, 2])
        return f"{match[1]}{nearby if abs(nearby) < 100 else pick(rng, [0, 3])} : {match[3]}"

    return edit(rng, text, r"(arith\.constant |linalg\.index )(-?\d\S*) : (\w+)", change)


def other_map(rng, text):
    """One operand of one op gets a map of its own."""
    maps = dict(re.findall(r"^(#map\d*) = affine_map<(.*)>$", text, re.MULTILINE))

    def change(match):
        loops, indices = (side[1:-1].split(", ") for side in maps[match[0]].split(" -> "))
        if loops == [""] or indices == [""]:
            return match[0]
        i, j = rng.integers(len(indices), size=2)
        old, loop = indices[i], pick(rng, loops)
        if rng.random() < 0.4:
            indices[i], indices[j] = indices[j], indices[i]
        else:
            forms = [loop, loop, "0", "1", f"({old}) floordiv 2", f"({old}) mod 3", f"{old} + 1"]
            indices[i] = pick(rng, [*forms, f"({old} + {loop}) floordiv 2", f"5 - ({old}) mod 6"])
        return f"affine_map<({', '.join(loops)}) -> ({', '.join(indices)})>"

    return edit(rng, text, r"#map\d*(?=[,\]])", change)


def other_number(rng, text, within=r"(?<= )rabbet\.[a-z_]+ .*?\}"):
    """A number in an attribute of one of Rabbet's ops."""

    def number(match):
        n = int(match[0])
        return str(pick(rng, [n + 1, n - 1, n * 4, n // 4, 1, 2, *[n * 2, n // 2] * 3]))

    def change(match):
        return edit(rng, match[0], r"(?<=[ \[])\d+(?=[,\]> }])", number) or match[0]

    return edit(rng, text, f"(?m){within}", change)


SCHEDULE = r"(?<=schedule = )#rabbet\.\w+(?:<.*?>)?"


def other_schedule(rng, text, schedules):
    """A schedule with another field, or one of `schedules()`, which other kernels have."""
    if rng.random() < 0.5:  # They are then chosen anew, to suit the schedule.
        text = re.sub(r"packings = \{.*?\}, ", "", text)
    if rng.random() < 0.3:
        return edit(rng, text, SCHEDULE, lambda _: pick(rng, schedules()))
    if rng.random() < 0.15:
        return edit(rng, text, SCHEDULE, lambda match: other_word(rng, match[0]) or match[0])
    if rng.random() < 0.1:
        return other_number(rng, text, r"rabbet\.target .*")
    return other_number(rng, text, SCHEDULE)


def other_position(rng, text):
    """An offset, a stride or a padding."""
    return other_number(rng, text, r"tensor\.(?:\w+_slice|pad) .*?(?= :| \{)")


OF_GRAPHS = [other_word, other_word, swapped_operands, other_number]
OF_LINALG = [other_word, other_map, other_constant, other_scalar] * 2
OF_LINALG += [swapped_operands, other_initial_value, other_position]

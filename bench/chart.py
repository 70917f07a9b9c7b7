"""Draw the results of `race.py --json` as the manual's chart.

python bench/race.py --json build/race.json
python bench/chart.py build/race.json docs/race.svg
"""

import json
import sys
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

ENGINES = {
    "rabbet": ("Rabbet", "#b4531a"),
    "onnxruntime": ("ONNX Runtime", "#4c78a8"),
    "openvino": ("OpenVINO", "#72a8b2"),
    "iree": ("IREE", "#a0a0a0"),
}
WIDTH, LEFT, TOP, BAR, GAP, UNIT = 720, 140, 58, 12, 12, 320


def add(parent, tag, text=None, **attributes):
    values = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    SubElement(parent, tag, values).text = text


def draw(models):
    """Each bar is a speed relative to ONNX Runtime's, so longer is faster."""
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", style="font: 12px sans-serif")
    add(svg, "rect", width="100%", height="100%", fill="white")
    add(
        svg, "text", "Speed relative to ONNX Runtime (longer is faster)", x=LEFT, y=20, font_size=14
    )
    raced = [
        ENGINES[name] for name in ENGINES if any(name in x["seconds"] for x in models.values())
    ]
    for column, (label, colour) in enumerate(raced):
        add(svg, "rect", x=LEFT + 125 * column, y=32, width=BAR, height=BAR, fill=colour)
        add(svg, "text", label, x=LEFT + 125 * column + 17, y=42)
    y = TOP
    for name, result in models.items():
        seconds = result["seconds"]
        middle = y + BAR * len(seconds) // 2 + 4
        add(svg, "text", name, x=LEFT - 8, y=middle, text_anchor="end")
        for engine in (engine for engine in ENGINES if engine in seconds):
            speed = seconds["onnxruntime"] / seconds[engine]
            length = round(speed * UNIT)
            add(svg, "rect", x=LEFT, y=y, width=length, height=BAR - 1, fill=ENGINES[engine][1])
            add(svg, "text", f"{speed:.2f}", x=LEFT + length + 4, y=y + 10, font_size=10)
            y += BAR
        y += GAP
    svg.attrib |= {"width": str(WIDTH), "height": str(y), "viewBox": f"0 0 {WIDTH} {y}"}
    indent(svg)
    return tostring(svg, "unicode") + "\n"


if __name__ == "__main__":
    results, picture = map(Path, sys.argv[1:])
    picture.write_text(draw(json.loads(results.read_text())["models"]))

"""Draws the README's chart: groups of bars, each saying how many times less CPU paramd needs than stock."""

import math
from xml.sax.saxutils import escape

WIDTH, LABELS, BAR_ROOM, ROW = 720, 290, 370, 22
COLOURS = ["#2f6fde", "#d9731a"]


def draw(groups):
    """`groups` maps a heading to {label: ratio}. The scale is logarithmic, from 1."""
    top = 2 ** math.ceil(math.log2(max(ratio for bars in groups.values() for ratio in bars.values())))

    def x_of(ratio):
        return LABELS + BAR_ROOM * math.log(max(ratio, 1), top)

    def text(x, y, words, extra=""):
        return f'<text x="{x:.0f}" y="{y}" {extra}>{escape(words)}</text>'

    parts, y = [text(16, 26, "Times less server CPU than stock TensorFlow", 'font-size="16" font-weight="600"')], 34
    for (heading, bars), colour in zip(groups.items(), COLOURS):
        y += ROW + 6
        parts.append(text(16, y, heading, 'font-weight="600"'))
        for label, ratio in bars.items():
            y += ROW
            bar = f'<rect x="{LABELS}" y="{y - 12}" width="{x_of(ratio) - LABELS:.0f}" height="15" fill="{colour}"/>'
            parts += [text(28, y, label), bar, text(x_of(ratio) + 6, y, f"{ratio:.1f}")]
    for tick in (2**power for power in range(top.bit_length())):
        parts.insert(0, f'<path d="M{x_of(tick):.0f} 66V{y + 10}" stroke="#e3e3e3"/>')
        parts.append(text(x_of(tick), y + 26, str(tick), 'text-anchor="middle" fill="#666"'))
    size = f'viewBox="0 0 {WIDTH} {y + 40}" width="{WIDTH}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])

"""Draws the README's chart: panels of bars in two columns. Each panel has its own linear scale, from 0."""

import dataclasses
from xml.sax.saxutils import escape

MARGIN, PANEL_WIDTH, LABEL_WIDTH, LONGEST_BAR, BAR_PITCH, HEADING_HEIGHT = 20, 400, 128, 180, 22, 60
PARAMD_COLOUR, OTHER_COLOUR = "#2f6fde", "#aab1bc"


@dataclasses.dataclass
class Panel:
    title: str
    subtitle: str
    unit: str
    ours: dict  # paramd's bars, from label to value
    others: dict = dataclasses.field(default_factory=dict)


def _text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def _draw_panel(panel, left, top):
    yield _text(left, top + 14, panel.title, 'font-size="15" font-weight="600"')
    yield _text(left, top + 32, panel.subtitle, 'font-size="12" fill="#666"')
    bars = panel.ours | panel.others
    for place, (label, value) in enumerate(bars.items()):
        y, length = top + 56 + place * BAR_PITCH, max(LONGEST_BAR * value / max(bars.values()), 1)
        colour = PARAMD_COLOUR if label in panel.ours else OTHER_COLOUR
        digits = 2 if value < 1 else 1 if value < 100 else 0
        yield _text(left, y, label)
        yield f'<rect x="{left + LABEL_WIDTH}" y="{y - 12}" width="{length:.0f}" height="15" fill="{colour}"/>'
        yield _text(left + LABEL_WIDTH + length + 6, y, f"{value:.{digits}f} {panel.unit}")


def draw(panels, footnote):
    parts, top = [], MARGIN
    for first in range(0, len(panels), 2):
        pair = panels[first : first + 2]
        for column, panel in enumerate(pair):
            parts += _draw_panel(panel, MARGIN + column * PANEL_WIDTH, top)
        top += HEADING_HEIGHT + BAR_PITCH * max(len(panel.ours | panel.others) for panel in pair)
    parts.append(_text(MARGIN, top + 6, footnote, 'font-size="12" fill="#666"'))
    width = MARGIN + 2 * PANEL_WIDTH
    size = f'viewBox="0 0 {width} {top + MARGIN}" width="{width}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])

"""A sitting's results as bars, with a panel for each workload."""

from html import escape

from benchmarks.contenders import CONTENDERS
from benchmarks.tables import COMPARED, number

PANEL, LABELS, BARS, ROW, MARGIN = 450, 180, 200, 22, 20

# It has a background of its own, since a page's theme need not be the system's.
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 } .title { font-weight: 600 } .ground { fill: #fff }
.fanfold { fill: #0969da } .peer { fill: #8c959f } .bare { fill: none; stroke: #8c959f; stroke-dasharray: 3 2 }
@media (prefers-color-scheme: dark) { text { fill: #e6edf3 } .ground { fill: #0d1117 } .fanfold { fill: #58a6ff } }
"""


def _panel(workload: str, rivals: dict, x: int, y: int) -> list[str]:
    key, unit = COMPARED[workload]
    is_rate, longest = key == "per_second", max(found[key] for found in rivals.values())
    title = f"{workload}: {unit}, {'higher' if is_rate else 'lower'} is better"
    parts = [f'<text class="title" x="{x}" y="{y + 14}">{title}</text>']
    for row, name in enumerate(sorted(rivals, key=lambda name: rivals[name][key], reverse=is_rate), 1):
        value, top, left = rivals[name][key], y + 4 + row * ROW, x + LABELS
        width, kind = max(1, round(BARS * value / longest)), "peer" if CONTENDERS[name].peer else name
        parts += [
            f'<text x="{left - 8}" y="{top + 12}" text-anchor="end">{escape(CONTENDERS[name].title)}</text>',
            f'<rect class="{kind}" x="{left}" y="{top}" width="{width}" height="15" rx="2"/>',
            f'<text x="{left + width + 6}" y="{top + 12}">{number(value)}</text>',
        ]
    return parts


def svg(figures: dict) -> str:
    measured = [workload for workload in COMPARED if figures.get(workload)]
    measured.sort(key=lambda workload: -len(figures[workload]))
    parts, bottoms = [], [MARGIN, MARGIN]
    for workload in measured:
        column = bottoms.index(min(bottoms))
        parts += _panel(workload, figures[workload], MARGIN + column * PANEL, bottoms[column])
        bottoms[column] += (len(figures[workload]) + 2) * ROW
    size = f'width="{2 * PANEL + MARGIN}" height="{max(bottoms)}"'
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {2 * PANEL + MARGIN} {max(bottoms)}" role="img">',
        "<title>Fanfold beside its peers, by workload</title>",
        f'<style>{_STYLE}</style><rect class="ground" {size} rx="6"/>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])

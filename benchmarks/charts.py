"""Bar charts of a benchmark's times."""

from pathlib import Path

from emberstore.tools.plots import PlotFile

_OURS, _PEERS = ("#d9480f", "#f4a261"), ("#495057", "#adb5bd", "#4c7a9f")


def draw_bars(path: Path, unit: str, cases: dict[str, dict[str, float]]) -> None:
    """A group of bars for each case, with one for each contender."""
    names = list(dict.fromkeys(name for bars in cases.values() for name in bars))
    ours, peers = iter(_OURS), iter(_PEERS)
    colours = {name: next(ours if name.startswith("emberstore") else peers) for name in names}
    count = sum(len(bars) + 0.7 for bars in cases.values())
    with PlotFile.checked(path, force=True).figure(7.5, 1.1 + 0.19 * count) as figure:
        axes, at, middles, samples = figure.subplots(), 0.0, [], {}
        for bars in cases.values():
            middles.append(at + (len(bars) - 1) / 2)
            for name, value in bars.items():
                samples[name] = axes.barh(at, value, 0.9, color=colours[name])
                axes.bar_label(samples[name], [f"{value:,.0f}"], padding=3, fontsize=8)
                at += 1
            at += 0.7
        axes.set_yticks(middles, list(cases))
        axes.set_xlabel(f"{unit} (less is better)")
        axes.margins(x=0.08, y=0.02)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(samples.values(), samples, loc="outside upper center", ncols=4, frameon=False)

"""Draw what `benchmarks.training --json` measured. Run: python -m benchmarks.plot FIGURES.json docs/training.png"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {
    "float": "#9aa0a6",
    "float-replayed": "#5f6368",
    "nnie": "#f6aea9",
    "nnie-replayed": "#188038",
    "int8-replayed": "#81c995",
}


def main():
    figures, picture = json.loads(Path(sys.argv[1]).read_text()), sys.argv[2]
    cases = figures["cases"]
    methods = [method for method in COLOURS if any(method in rows for rows in cases.values())]
    bar = 0.85 / len(methods)  # of the space between two cases
    figure, panels = plt.subplots(1, 2, figsize=(11, 1 + 0.75 * len(cases)), sharey=True, layout="constrained")
    for panel, key, title in zip(panels, ("seconds", "bytes"), ("Step time", "Memory"), strict=True):
        for offset, method in enumerate(methods):
            ratios = {
                at: rows[method][key] / rows["float"][key] for at, rows in enumerate(cases.values()) if method in rows
            }
            places = [at + (offset - (len(methods) - 1) / 2) * bar for at in ratios]
            bars = panel.barh(places, list(ratios.values()), 0.95 * bar, color=COLOURS[method], label=method)
            panel.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
        panel.set_title(f"{title}, as a ratio to float")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(cases)), [name.replace(", ", "\n", 1) for name in cases])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(methods), frameon=False)
    figure.suptitle(figures["machine"], fontsize=9)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main()

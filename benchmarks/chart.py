"""The README's chart."""

PANELS = {"blocked": "Training loop blocked", "durable": "Until durable", "load": "Cold load"}


def draw(figures, path):
    from matplotlib.figure import Figure

    names = [name for name, found in figures.items() if "load" in found]
    colours = ["#1f6feb" if name == "stepsafe" else "#adb5bd" for name in names]
    figure = Figure(figsize=(10, 2.4), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS.items(), strict=True):
        axes.bar_label(
            axes.barh(names, [figures[name][key] for name in names], color=colours), fmt="%.0f ms", padding=3
        )
        axes.set(title=title, xticks=[], xmargin=0.3, ylim=(len(names) - 0.4, -0.6))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=120)

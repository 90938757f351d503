"""The pictures in the README and in docs/performance.md."""

from moefast.analysis.figures import matplotlib, new_figure

OURS, THEIRS = "#1f6fb4", "#b5b5b5"
SETS = {"twitter": "Twitter", "motif": "Motif", "hiv": "HIV"}


def plot_times(rows, where, path):
    """From the benchmarks' table, the whole model's times beside the eager peer's."""
    panels = {"Training step": {}, "Inference": {}, "Inference, one graph": {}}
    for title, peer, theirs, ours, ratio, _ in rows:
        workload, _, shape = title.partition(", ")
        dataset, _, count = shape.partition("-")
        panel = workload.capitalize() + (", one graph" if count == "1" else "")
        if panel in panels and peer == "PyG":
            panels[panel][SETS[dataset]] = theirs, ours, ratio
    figure = new_figure(9, 2.3)
    for axes, (title, bars) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for y, (theirs, ours, ratio) in enumerate(bars.values()):
            axes.barh(y - 0.2, theirs, 0.38, color=THEIRS, label="plain PyG" * (y == 0))
            bar = axes.barh(y + 0.2, ours, 0.38, color=OURS, label="moefast" * (y == 0))
            axes.bar_label(bar, [f"{ratio:.1f}\N{MULTIPLICATION SIGN}"], padding=3)
        axes.set(title=title, xlabel=f"ms on {where}", yticks=range(len(bars)), yticklabels=bars)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right", frameon=False)
    figure.savefig(path)


def plot_curves(curves, path):
    """`curves[axis][threads]` lists (size, milliseconds, megabytes)."""
    figure = new_figure(9, 4.6)
    grid = figure.subplots(2, len(curves), sharex="col")
    for (time, memory), (axis, by_threads) in zip(grid.T, curves.items(), strict=True):
        for (threads, points), color in zip(by_threads.items(), (OURS, THEIRS), strict=False):
            sizes, milliseconds, megabytes = zip(*points, strict=True)
            label = f"{threads} thread" + "s" * (threads > 1)
            time.loglog(sizes, milliseconds, "o-", color=color, markersize=3, label=label)
            memory.loglog(sizes, megabytes, "o-", color=color, markersize=3)
        memory.set_xlabel(axis)
    for axes in grid.flat:
        axes.tick_params(which="minor", labelleft=False, labelbottom=False)
        for scale in (axes.xaxis, axes.yaxis):
            scale.set_major_formatter(matplotlib("ticker").EngFormatter(sep=""))
        axes.yaxis.set_major_locator(matplotlib("ticker").LogLocator(subs=(1, 3)))
    grid[0, 0].set_ylabel("training step, ms")
    grid[1, 0].set_ylabel("peak memory, MB")
    grid[0, 0].legend(frameon=False)
    figure.savefig(path)

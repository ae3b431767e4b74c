"""curves.png: a panel for each thing that a run has measured, over the epochs."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

# For each panel, the keys of metrics.jsonl and their names in the legend.
_PANELS = {
    "Loss": {"loss": "training", "val_loss": "validation"},
    "Accuracy (%)": {"accuracy": "training", "val_accuracy": "validation"},
    "EER (%)": {"eer": "on --eval-data"},
    "Learning rate": {"lr": ""},
    "Crops/s": {"images_per_second": ""},
}


def curves(rows: Sequence[Mapping[str, float]], margin_warmup_epochs: float) -> Figure:
    """Draw a run's curves. The margin's warm-up is shaded, because a growing margin raises the loss."""
    measured = {"loss"}.union(*rows)
    titles = [title for title, keys in _PANELS.items() if measured & keys.keys()]
    figure = Figure(figsize=(8, 0.5 + 1.8 * len(titles)), layout="constrained")
    panels = figure.subplots(len(titles), sharex=True, squeeze=False)[:, 0]
    for axes, title in zip(panels, titles, strict=True):
        for key, label in _PANELS[title].items():
            if points := [(row["epoch"], row[key]) for row in rows if key in row]:
                axes.plot(*zip(*points, strict=True), marker="." if len(points) < 100 else "", label=label)
        if title == "Loss" and margin_warmup_epochs and rows:
            end = min(margin_warmup_epochs, rows[-1]["epoch"])
            axes.axvspan(0, end, color="0.92", label="the margin grows, which raises the loss")
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
        axes.set_ylabel(title)
        axes.grid(lw=0.3)
    panels[-1].set_xlabel("Epoch")
    return figure

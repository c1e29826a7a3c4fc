"""How well an order mixes: the classes in its batches, what a linear model learns from it, and a chart of both."""

import numpy as np

from sharded import data
from sharded.data import BATCH, CLASSES, FEATURES

LEARNING_RATE = 0.5
CHECKS = 25
COLOURS = ["#555555", "#d9480f", "#4c78a8"]


def classes_in_batches(order):
    labels = np.sort(data.labels_of(order[: len(order) // BATCH * BATCH]).reshape(-1, BATCH))
    return 1 + np.count_nonzero(np.diff(labels), axis=1)


def accuracies(order):
    """Of softmax regression under plain SGD, on records that it has not seen, at even steps through one epoch."""
    test_labels = np.arange(20_000) % CLASSES
    test_features = data.features_for(test_labels, 2)
    weights, bias = np.zeros((FEATURES, CLASSES), np.float32), np.zeros(CLASSES, np.float32)
    found = []
    for part in np.array_split(order[: len(order) // BATCH * BATCH].reshape(-1, BATCH), CHECKS):
        for batch in part:
            features = data.all_features()[batch]
            scores = features @ weights + bias
            errors = np.exp(scores - scores.max(axis=1, keepdims=True))
            errors /= errors.sum(axis=1, keepdims=True)
            errors[np.arange(BATCH), data.labels_of(batch)] -= 1
            weights -= LEARNING_RATE / BATCH * features.T @ errors
            bias -= LEARNING_RATE * errors.mean(axis=0)
        found.append(np.mean((test_features @ weights + bias).argmax(axis=1) == test_labels))
    return np.array(found)


def draw(curves, path):
    """`curves` maps a name to the classes in each batch and the accuracies."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    classes, accuracy = figure.subplots(1, 2)
    for (name, (counts, scores)), colour in zip(curves.items(), COLOURS, strict=True):
        classes.plot(np.linspace(0, 100, len(counts)), counts, color=colour, linewidth=0.7, alpha=0.85)
        accuracy.plot(np.linspace(0, 100, CHECKS + 1), [1 / CLASSES, *scores], color=colour, label=name)
    classes.set_title(f"Classes in a batch of {BATCH}", loc="left", fontsize=10)
    accuracy.set_title("Accuracy of a linear model", loc="left", fontsize=10)
    for axes, top in (classes, CLASSES), (accuracy, 0.8):
        axes.set(xlabel="percent of the epoch", xlim=(0, 100), ylim=(0, top))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)

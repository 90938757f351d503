"""The recipe `molecular`: the defaults for users' own molecules. docs/results.md measures them."""

from typing import Any

from moefast.data.graphs import Dataset

RECIPE = "molecular"
METHODS = ("causal-moe", "erm", "ensemble")  # the mixture, and its controls

SETTINGS = {
    "recipe": RECIPE,
    "molecule_features": "both",
    "backbone": "gin",
    "num_experts": 4,
    "hidden_channels": 64,
    "dropout": 0.2,
    "keep_rate": 0.9,
    "lr": 2e-3,
    "schedule": "constant",
    "drop_last": True,
    "average_epochs": 2.0,
    "refresh_batches": 4,
}
STEPS, STEPS_WITHOUT_GAIN = 800, 300
FEWEST_EPOCHS, MOST_EPOCHS, FEWEST_EPOCHS_WITHOUT_GAIN = 20, 100, 8
DECAY_TIMES_ROWS = 3.0  # a fixed prior, which more rows outweigh
MOST_DECAY = 5e-3


def molecular_defaults(given: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    """Nothing, where the recipe does not apply. A given number of epochs is trained to its end."""
    recipe = given.get("recipe", RECIPE if "data" in given else None)
    if recipe != RECIPE or given["method"] not in METHODS or dataset.inputs != "molecules":
        return {}
    rows = len(dataset.splits["train"])
    size = 32 if rows < 4000 else 64 if rows < 16_000 else 128
    decay = min(float(f"{DECAY_TIMES_ROWS / rows:.1g}"), MOST_DECAY)
    defaults = SETTINGS | {"batch_size": size, "weight_decay": decay}
    if dataset.schema.targets.task == "regression":
        defaults["dropout"] = 0.0
    if "epochs" not in given:
        steps = max(rows // given.get("batch_size", size), 1) * given.get("passes", 1)
        defaults["epochs"] = min(max(STEPS // steps, FEWEST_EPOCHS), MOST_EPOCHS)
        defaults["burn_in"] = 0.25  # or a small val may favour a model that has hardly begun
        defaults["stop_after"] = max(STEPS_WITHOUT_GAIN // steps, FEWEST_EPOCHS_WITHOUT_GAIN)
    return defaults

"""Settings by dataset. `full` holds the authors'; `small` is a quick look at the same task."""

from typing import Any

from moefast._checks import check_choice

PRESETS: dict[tuple[str, str], dict[str, dict[str, Any]]] = {
    ("twitter", "length"): {
        "full": {"batch_size": 512, "lr": 1e-4, "epochs": 20, "keep_rate": 0.55},
    },
    ("motif", "basis"): {
        "full": {"batch_size": 128, "epochs": 25, "gate_epochs": 5, "keep_rate": 0.55},
        "small": {
            "num_graphs": 9000,
            "hidden_channels": 64,
            "batch_size": 64,
            "epochs": 25,
            "warm_up_epochs": 5,
        },
    },
    ("motif", "size"): {
        "full": {"batch_size": 64, "epochs": 70, "gate_epochs": 5, "keep_rate": 0.8},
    },
}


def preset_options(dataset: str, domain: str, name: str) -> dict[str, Any]:
    presets = PRESETS[dataset, domain]
    check_choice(f"preset for {dataset} ({domain})", name, presets)
    return dict(presets[name])

"""Settings by dataset. `full` holds the authors'; `small` is a quick look at the same task."""

from typing import Any

from moefast._checks import check_choice

PRESETS: dict[tuple[str | None, str | None], dict[str, dict[str, Any]]] = {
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
    ("cfp-motif", "basis"): {
        "full": {"batch_size": 64, "lr": 5e-4, "epochs": 30, "keep_rate": 0.85},
    },
    ("sst2", "length"): {
        "full": {"batch_size": 64, "epochs": 30, "keep_rate": 0.2, "pooling": "sum", "alpha": 1.0},
    },
    ("hiv", "scaffold"): {
        "full": {"batch_size": 64, "epochs": 50, "keep_rate": 0.7, "pooling": "sum"},
    },
    ("hiv", "size"): {
        "full": {"batch_size": 512, "epochs": 70, "keep_rate": 0.6, "pooling": "sum"},
    },
    (None, None): {  # users' own graphs
        "full": {"hidden_channels": 300, "epochs": 30, "keep_rate": 0.7},
        "small": {"hidden_channels": 64, "epochs": 30, "keep_rate": 0.7},
    },
}


def preset_options(dataset: str | None, domain: str | None, name: str) -> dict[str, Any]:
    presets = PRESETS[dataset, domain]
    check_choice(f"preset for {dataset} ({domain})" if dataset else "preset", name, presets)
    return dict(presets[name])

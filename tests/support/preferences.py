"""Small runs of KTO, ORPO and SimPO."""

from tests.support.objectives import PREFERENCES, run_of, write_rows

LABELLED = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if row % 3 else "rejected"], "label": bool(row % 3)}
    for row, pair in enumerate(PREFERENCES)
]


def settings_of(name, model, folder):
    settings = run_of("dpo" if name == "simpo" else name, model, folder)
    if name == "kto":
        write_rows(folder / "rows.jsonl", LABELLED)
    return settings | ({"dpo.loss_type": "simpo", "dpo.cpo_alpha": 0.5} if name == "simpo" else {})

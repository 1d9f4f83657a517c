import pandas as pd

from tmlc_dist.cli import main


def test_run_importance_omits_a_word_that_only_one_group_has(tmp_path):
    rows = [
        {
            "patient_id": f"p{patient}",
            "text": f"{('cough', 'rash')[patient % 2]} for surname{chr(97 + patient)} visit {patient * 4 + visit}",
            "label": patient % 2,
        }
        for patient in range(24)
        for visit in range(4)
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "notes.csv", index=False)
    assert main(["train", "--local", "--data", str(tmp_path / "notes.csv"), "--out", str(tmp_path / "run")]) == 0
    importance = (tmp_path / "run/importance.csv").read_text()
    assert "cough" in importance and "surname" not in importance

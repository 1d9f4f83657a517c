"""The results published in the TMLC paper, in percent. They are used only for display."""

# Table 4: rows, classes and the widths of the views, by which a set is recognised in any file format.
DATASET_SHAPES = {
    "handwritten": (2000, 10, (240, 76, 216, 47, 64, 6)),
    "pie": (680, 68, (484, 256, 279)),
    "caltech101-20": (2386, 20, (48, 40, 254, 1984, 512, 928)),
    "nus-wide": (2400, 12, (64, 144, 73, 128, 225, 500)),
    "scene15": (4485, 15, (20, 59, 40)),
    "animal": (11673, 20, (2689, 2000, 2001, 2000)),
}
# Mean and standard deviation, for the sets in the order above.
_TABLE1 = {
    "tlc": [(84.20, 1.05), (36.32, 0.67), (79.04, 1.22), (19.00, 0.61), (42.54, 1.30), (16.54, 0.10)],
    "h2t": [(90.13, 0.12), (31.54, 0.61), (83.12, 0.22), (17.97, 0.33), (38.59, 0.25), (15.84, 0.10)],
    "tmc": [(92.65, 0.28), (46.18, 0.92), (84.91, 0.21), (22.44, 0.39), (32.22, 0.50), (24.23, 0.12)],
    "ecml": [(91.48, 0.34), (47.28, 0.74), (82.87, 0.56), (22.35, 0.27), (41.31, 0.71), (24.31, 0.08)],
    "dua-nets": [(91.53, 1.86), (8.96, 1.08), (77.60, 2.00), (20.45, 1.72), (36.72, 1.10), (14.89, 0.65)],
    "dcp": [(93.48, 1.33), (4.56, 0.64), (86.54, 1.15), (29.04, 2.21), (53.56, 1.22), (18.77, 0.63)],
    "uimc": [(91.35, 0.46), (45.88, 1.51), (79.58, 0.74), (20.98, 0.80), (48.02, 0.38), (20.90, 0.41)],
    "dmvls": [(81.28, 1.05), (11.62, 1.18), (72.03, 1.29), (21.48, 1.19), (30.19, 0.88), (18.63, 0.81)],
    "tmlc-v1": [(93.40, 0.28), (48.38, 1.03), (83.76, 0.48), (26.31, 0.19), (45.20, 0.41), (24.34, 0.06)],
    "tmlc-v2": [(96.15, 0.12), (49.26, 0.66), (88.85, 0.81), (38.22, 0.44), (57.69, 0.44), (30.83, 0.15)],
    "tmlc-paper": [(96.25, 0.32), (62.43, 0.70), (89.48, 0.24), (38.96, 0.37), (58.57, 0.37), (31.35, 0.20)],
}
# Normal and conflictive.
_TABLE2 = {
    "ecml": [(97.00, 92.69), (94.85, 81.62), (93.88, 90.53), (40.54, 37.04), (70.12, 61.50), (58.31, 49.39)],
    "tmlc-paper": [(97.50, 94.80), (95.59, 83.67), (93.08, 90.99), (46.04, 42.17), (71.57, 62.74), (59.48, 51.05)],
}
# Head, medium and tail, for the last four sets.
_TABLE3 = {
    "tlc": [(99.51, 95.70, 24.26), (33.18, 22.93, 7.82), (89.95, 42.46, 11.26), (56.57, 19.76, 2.84)],
    "tmc": [(98.85, 95.70, 24.92), (40.32, 21.01, 4.62), (83.98, 7.51, 0.48), (70.46, 25.67, 1.66)],
    "dcp": [(98.31, 96.98, 49.18), (38.57, 25.96, 26.15), (90.26, 68.83, 22.04), (60.83, 21.58, 4.12)],
    "dmvls": [(99.24, 79.34, 9.84), (47.93, 23.53, 4.10), (92.78, 45.76, 1.13), (75.08, 20.58, 0.03)],
    "tmlc-paper": [(100.00, 99.14, 58.40), (47.62, 41.11, 41.54), (98.12, 55.02, 28.53), (81.12, 48.41, 9.50)],
}


def identify_paper_dataset(dataset_name: str, row_count: int, class_count: int, widths: list[int]) -> str | None:
    """Match by shape. With the paper's name, the views may differ: the public NUS-WIDE file reportedly lacks one."""
    for name, (expected_rows, expected_classes, expected_widths) in DATASET_SHAPES.items():
        if (row_count, class_count) == (expected_rows, expected_classes) and (
            sorted(widths) == sorted(expected_widths) or dataset_name.lower() == name
        ):
            return name
    return None


def get_published_results(paper_set: str | None) -> dict[str, dict[str, tuple[float, ...]]]:
    """Return each method's results on `paper_set`, by table."""
    negative_index = list(DATASET_SHAPES).index(paper_set) - len(DATASET_SHAPES) if paper_set else None
    tables: dict[str, dict] = {"table1": _TABLE1, "table2": _TABLE2, "table3": _TABLE3}
    return {
        name: {
            method: row[negative_index]
            for method, row in table.items()
            if negative_index and -negative_index <= len(row)
        }
        for name, table in tables.items()
    }

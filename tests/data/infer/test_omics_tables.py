"""Inference on tables in the layouts of cBioPortal, GEO and sensor archives."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tmlc_dist.cli import main
from tmlc_dist.data import describe_source, load_views, open_source
from tmlc_dist.errors import ConfigError, DataError

ROW_COUNT = 24
RNG = np.random.default_rng(0)
PATIENTS = [f"ST-7B-{200 + i}" for i in range(ROW_COUNT)]
SAMPLES = [f"{patient}-01" for patient in PATIENTS]
Y = np.array(["luminal", "basal", "her2"])[np.arange(ROW_COUNT) % 3]
RNA = pd.DataFrame(np.arange(ROW_COUNT * 4).reshape(ROW_COUNT, 4) + 0.5, SAMPLES, ["TP53", "EGFR", "MYC", "KRAS"])
CNA = -RNA.iloc[:, :3]
LABEL_TABLE = pd.DataFrame({"PATIENT_ID": PATIENTS, "SAMPLE_ID": SAMPLES, "SUBTYPE": Y})
CLINICAL = {"samples": "columns", "label": "SUBTYPE"}


def format_transposed(frame):
    return frame.T.to_csv(sep="\t", index_label="Hugo_Symbol")


def format_tsv(frame, **options):
    return frame.to_csv(sep="\t", index=False, **options)


def shuffle_rows(frame):
    return frame.iloc[np.random.default_rng(frame.shape[1]).permutation(len(frame))]


def assert_study(data, rows=slice(None)):
    assert_array_equal(data.views["rna"], RNA.to_numpy()[rows])
    assert_array_equal(data.views.get("cna", CNA.to_numpy()[rows]), CNA.to_numpy()[rows])
    assert data.labels.tolist() == Y[rows].tolist()


@pytest.fixture
def assays(write):
    return [write("rna.txt", format_transposed(RNA)), write("cna.txt", format_transposed(shuffle_rows(CNA)))]


@pytest.mark.parametrize("flags", [{}, {"id": "SAMPLE_ID"}])
@pytest.mark.parametrize("preamble", ["", "#Who\tWhat\tKind\n#STRING\tSTRING\tSTRING\n#1\t1\t1\n"])
def test_label_table_is_joined_by_id(write, assays, flags, preamble):
    sheet = write(
        "clinical.txt", preamble + format_tsv(shuffle_rows(LABEL_TABLE)) + "# exported on Monday\n" * bool(preamble)
    )
    assert_study(load_views(assays, label_file=sheet, **CLINICAL, **flags))


def test_series_matrix_comment_lines_are_skipped(write):
    preamble = (
        "".join(f"!Sample_note{i}" + '\t"x y"' * ROW_COUNT + "\n" for i in range(300))
        + "\n!series_matrix_table_begin\n"
    )
    rna = write(
        "rna.txt", preamble + format_transposed(RNA).replace("Hugo_Symbol", '"ID_REF"') + "!series_matrix_table_end\n"
    )
    assert_study(load_views([rna, write("labels.tsv", format_tsv(LABEL_TABLE))], samples="columns"))


def test_commented_header_is_read(write):
    data = load_views(write("t.csv", "# made by NumPy\n# a_1,a_2,label\n1.5,2,0\n3.5,4,1\n"))
    assert data.features == {"a": ("a_1", "a_2")} and data.labels.tolist() == [0, 1]


def test_ids_with_a_comment_prefix_are_rows(write):
    assert load_views(write("t.csv", "id,a_1,a_2\n#1,1.5,2\n#2,3.5,4\n")).ids.tolist() == ["#1", "#2"]


def test_table_with_ids_is_aligned_by_position_only_on_request(write):
    paths = [
        write("rna.csv", RNA.to_csv(index_label="sample")),
        write("cna.csv", CNA.assign(label=Y).to_csv(index=False)),
    ]
    with pytest.raises(DataError, match=r"rna.csv has ids.*cna.csv.*--id none"):
        load_views(paths)
    assert_study(load_views(paths, id="none"))


def test_repeated_patients_in_different_orders_are_not_aligned_by_position(write):
    frame = RNA.assign(patient=np.repeat(PATIENTS[:12], 2))
    paths = [write("a.csv", frame.to_csv(index=False)), write("b.csv", shuffle_rows(frame).to_csv(index=False))]
    for group in (None, "none"):
        with pytest.raises(DataError, match="different orders"):
            load_views(paths, group=group)


def test_spec_sets_options_per_file(write, assays, tmp_path, capsys):
    write("clinical.txt", "Cohort\tof\t2019\nsecond\tline\there\n" + format_tsv(LABEL_TABLE))
    files = "- {path: rna.txt, samples: columns}\n- {path: cna.txt, samples: columns}\n"
    spec = write("a.yaml", f"files:\n{files}- {{path: clinical.txt, skip_lines: 2, label: SUBTYPE, holds: labels}}\n")
    assert_study(load_views(spec))
    output_path = tmp_path / "elsewhere" / "data.yaml"
    assert not main(["inspect", str(spec), "--write-spec", str(output_path)])
    assert "'SUBTYPE' in" in capsys.readouterr().out and "path: ../rna.txt" in output_path.read_text()
    assert_study(load_views(output_path))
    assert (
        main(["inspect", str(spec), "--write-spec", str(output_path)]) and "already exists" in capsys.readouterr().err
    )
    output_path.write_text(output_path.read_text().replace("[TP53, EGFR, MYC]", "[MYC]"))
    assert load_views(output_path).features["cna"] == ("MYC",)
    assert load_views(output_path, group="PATIENT_ID").groups.tolist() == PATIENTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("files:\n- {path: rna.txt, lable: x}", "files > 1 > lable: there is no such setting"),
        ("files:\n- {path: rna.txt, samples: both}", "samples: Input should be"),
        ("files:\n- {path: rna.txt, label: kind}", "rna.txt has no column 'kind', the spec's label"),
        ("files:\n- {path: rna.txt, ignore: [kind]}", "nothing named 'kind'"),
        ("files: [", "Cannot read the spec"),
        ("recipe: paper", "no such setting"),
        ("", "top"),
    ],
)
def test_invalid_spec_is_rejected(write, assays, text, message):
    with pytest.raises((ConfigError, DataError), match=message):
        open_source(write("data.yaml", text))


def test_gene_annotations_are_excluded_and_duplicate_names_are_suffixed(write):
    genes = RNA.T.reset_index(names="Hugo_Symbol").assign(Hugo_Symbol=["TP53", "MYC", "MYC", ""])
    genes.insert(1, "Entrez_Gene_Id", [7157, 1956, 4609, 3845])
    genes.insert(2, "Cytoband", ["17p", "7p", "8q", "12p"])
    data = load_views(
        [write("rna.txt", format_tsv(genes)), write("labels.tsv", format_tsv(LABEL_TABLE))], samples="columns"
    )
    assert_study(data)
    assert data.features["rna"] == ("TP53", "MYC", "MYC.1", "Unnamed: 4")
    with pytest.raises(DataError, match="several columns for the sample 'ST-7B-200-01'"):
        load_views(write("rna.txt", format_transposed(RNA.iloc[[0, 1, 0]])), samples="columns")


def test_orientation_is_inferred_per_table_from_matching_ids(write, assays):
    clinic = LABEL_TABLE.assign(age=np.arange(ROW_COUNT) + 40.5, sex=["F", "M"] * 12)
    data = load_views([*assays, write("clinic.tsv", format_tsv(shuffle_rows(clinic)))], **CLINICAL)
    assert_study(data)
    assert data.features["clinic"] == ("age", "sex=F", "sex=M")


def test_labels_are_read_from_a_row_of_a_transposed_table(write):
    assert_study(load_views(write("rna.txt", format_transposed(RNA.assign(SUBTYPE=Y))), **CLINICAL))


def test_patient_table_is_joined_to_each_sample(write, assays):
    patients = np.repeat(PATIENTS[:12], 2)
    sheet = write("samples.txt", format_tsv(LABEL_TABLE.assign(PATIENT_ID=patients)))
    ages = write(
        "patients.txt",
        format_tsv(shuffle_rows(pd.DataFrame({"PATIENT_ID": PATIENTS[1:13], "age": np.arange(1, 13.0)}))),
    )
    data = load_views([*assays, sheet, ages], **CLINICAL)
    assert_study(data)
    assert data.groups.tolist() == patients.tolist()
    assert_array_equal(data.views["patients"][:, 0], np.repeat([np.nan, *range(1, 12)], 2))


def test_ids_of_different_lengths_require_id_prefix(write):
    paths = [
        write("rna.txt", format_transposed(RNA.rename(index="{}A-11R".format))),
        write("cna.txt", format_transposed(shuffle_rows(CNA))),
    ]
    paths.append(write("labels.tsv", format_tsv(LABEL_TABLE.drop(columns="SAMPLE_ID"))))
    with pytest.raises(DataError, match=r"--id-prefix 9\."):
        load_views(paths, samples="columns")
    assert_study(load_views(paths, samples="columns", id_prefix=9))


def test_shared_id_prefix_is_the_group(write):
    names = [f"{PATIENTS[i % 12]}-0{i // 12}" for i in range(ROW_COUNT)]
    labels = write("labels.tsv", format_tsv(LABEL_TABLE.drop(columns="SAMPLE_ID")[:12]))
    data = load_views(
        [write("rna.txt", format_transposed(RNA.set_axis(names))), labels], samples="columns", id_prefix=9
    )
    assert_study(data)
    assert data.groups.tolist() == PATIENTS[:12] * 2


def test_ids_mangled_by_r_require_loose_ids(write):
    rna = write("rna.txt", format_transposed(RNA.rename(index=lambda name: name.replace("-", "."))))
    paths = [rna, write("labels.tsv", format_tsv(shuffle_rows(LABEL_TABLE.drop(columns="PATIENT_ID"))))]
    with pytest.raises(DataError, match="--loose-ids"):
        load_views(paths, samples="columns")
    assert_study(load_views(paths, samples="columns", loose_ids=True))


def test_long_format_is_rejected(write):
    long = RNA.reset_index(names="sample").melt("sample", var_name="gene")
    with pytest.raises(DataError, match=r"long.tsv is a long table.*pivot"):
        load_views([write("long.tsv", format_tsv(long)), write("labels.tsv", format_tsv(LABEL_TABLE))])


def test_unlabelled_samples_are_counted_skipped_and_kept(write, assays, tmp_path, read, small_batches):
    sheet = LABEL_TABLE.assign(SUBTYPE=["NA", "[Not Available]", *Y[2:]]).drop(index=[7])
    flags = ["--samples", "columns", "--label-file", str(write("sheet.tsv", format_tsv(sheet)))]
    output_path, labelled = tmp_path / "all.parquet", np.delete(np.arange(ROW_COUNT), [0, 1, 7])
    assert not main(["convert", *map(str, assays), *flags, "--out", str(output_path)])
    assert_study(load_views(output_path), labelled)
    source = open_source(output_path)
    assert "without a label: 3 of 24" in describe_source(source, brief=True)
    assert_array_equal(read(source, 4, 9)[0], RNA.to_numpy()[labelled[4:9]])
    assert open_source(output_path, schema=source.schema).get_ids().tolist() == SAMPLES


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ("True TRUE True false", {}, ["True", "True", "True", "false"]),
        ("1 1.0 1 x", {}, ["1", "1", "1", "x"]),
        ("NA EU ? EU", {}, ["EU", "EU"]),
        ("NA EU ? EU", {"keep_labels": "NA"}, ["NA", "EU", "EU"]),
        ("None mild unknown mild", {"missing_labels": "unknown"}, ["None", "mild", "mild"]),
        ("0 1 -1 1", {"missing_labels": -1}, [0, 1, 1]),
        ("a A b b", {"keep_labels": "*"}, ["a", "A", "b", "b"]),
    ],
)
def test_labels_in_files_are_normalized(write, cells, options, expected):
    path = write("t.csv", "a_1,a_2,label\n" + "".join(f"1,2,{cell}\n" for cell in cells.split()))
    assert load_views(path, **options).labels.tolist() == expected


def test_single_letter_labels_differing_in_case_are_not_merged(write):
    frame = pd.DataFrame({"a_1": [1.5, 2, 3], "label": ["a", "A", "NA"]})
    with pytest.raises(DataError, match="--keep-label"):
        load_views(write("t.csv", frame.to_csv(index=False)))
    assert load_views(frame).labels.tolist() == ["a", "A", "NA"]


def test_subject_files_define_groups(write, tmp_path):
    for part, rows in (("train", slice(16)), ("test", slice(16, ROW_COUNT))):
        write(f"{part}/rna_{part}.txt", RNA[rows].to_csv(sep=" ", index=False, header=False))
        write(f"{part}/Signals/cna_{part}.txt", CNA[rows].to_csv(sep=" ", index=False, header=False))
        write(f"{part}/y_{part}.txt", "\n".join(Y[rows]))
        write(f"{part}/subject_{part}.txt", "\n".join(str(i // 4) for i in range(ROW_COUNT)[rows]))
    data = load_views([tmp_path / "train", tmp_path / "test"])
    assert_study(data)
    assert (
        len(data.views) == 2
        and data.groups.tolist() == [i // 4 for i in range(ROW_COUNT)]
        and data.test_rows.sum() == 8
    )


def test_groups_are_inferred_announced_and_converted(write, tmp_path, caplog):
    donors = [None, None, *np.repeat(PATIENTS[:11], 2)]
    path = write("rna.csv", RNA.assign(donor_id=donors, donor=["yes", "no"] * 12, label=Y).to_csv(index=False))
    data = load_views(path)
    assert len(set(data.groups)) == 13 and "donor=yes" in data.features["rna"]
    assert "Groups: 13, from 'donor_id'" in caplog.text
    assert load_views(path, group="none").groups is None
    assert not main(["convert", str(path), "--out", str(tmp_path / "o.parquet")])
    assert_array_equal(load_views(tmp_path / "o.parquet").groups, data.groups)


def test_requested_and_fractional_columns_stay_features(write):
    marked = write("m.csv", RNA.add_prefix("g_").assign(g_mark=np.arange(ROW_COUNT) % 3, label=Y).to_csv(index=False))
    assert "g_mark" in load_views(marked).ignored
    assert load_views(marked, views="g=g_*").features["g"][-1] == "g_mark"
    frame = RNA.set_axis(["RID", "GT", "lipID", "sample"], axis=1).assign(label=Y).reset_index(drop=True)
    for data in (frame, write("f.csv", frame.to_csv(index=False))):
        assert load_views(data, views="all=*").features["all"] == ("RID", "GT", "lipID", "sample")


@settings(derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_join_is_correct_or_raises(tmp_path_factory, data):
    """Sample k has the features k + 0.25 and k + 0.5 in every table, and the label k % 3."""

    def draw_option(*options):
        return data.draw(st.sampled_from(options))

    directory, row_count = tmp_path_factory.mktemp("study"), draw_option(6, 25)
    format_id = draw_option("S-{:03}".format, "{}x".format, lambda k: 1000 + 7 * k)
    is_transposed, names, paths = draw_option(False, True), [], []
    for name in ("a", "b", "labels"):
        rows = (
            data.draw(st.permutations(range(row_count)))[draw_option(0, 0, 1) :]
            if draw_option(True, False)
            else range(row_count)
        )
        k = np.array(rows)
        columns = {"kind": [f"c{i % 3}" for i in k]} if name == "labels" else {"p": k + 0.25, "q": k + 0.5}
        frame = pd.DataFrame(columns, [format_id(i) for i in rows])
        names.append(draw_option("id", "sample", "SAMPLE_ID", "patient", "barcode", "specimen_id", "Hugo_Symbol", ""))
        frame = frame.T if is_transposed and name != "labels" and draw_option(True, True, False) else frame
        paths.append(directory / f"{name}.csv")
        frame.to_csv(paths[-1], sep=draw_option(",", "\t", ";"), index_label=names[-1])
    options = {"id": draw_option(None, None, *filter(None, names)), "samples": "columns" if is_transposed else None}
    options |= {
        "label": draw_option(None, "kind"),
        "group": draw_option(None, "none"),
        "loose_ids": draw_option(False, True),
    }
    try:
        loaded = (
            load_views(paths, **options)
            if draw_option(True, False)
            else load_views(paths[:2], label_file=paths[2], **options)
        )
    except DataError:
        return
    index_by_id = {str(format_id(k)): k for k in range(row_count)}
    k = np.array([index_by_id[str(key)] for key in loaded.ids])
    assert loaded.labels.tolist() == [f"c{i % 3}" for i in k] and len(k) >= row_count - 3 and len(loaded.views) == 2
    for view in loaded.views.values():
        present = ~np.isnan(view[:, 0])
        assert present.sum() >= row_count - 2
        assert_array_equal(view[present], k[present, None] + [0.25, 0.5])


@pytest.mark.parametrize("extra", [{}, {"SUBTYPE": Y}])
def test_model_schema_determines_orientation(write, assays, extra):
    clinic = write("clinic.tsv", format_tsv(LABEL_TABLE.assign(age=np.arange(ROW_COUNT) + 40.5)))
    data = load_views([*assays, clinic], **CLINICAL)
    write("rna.txt", format_transposed(RNA.iloc[:, ::-1].assign(**extra)))
    new = load_views([*assays, clinic], like=data)
    np.testing.assert_equal(new.views, data.views)
    assert new.ids.tolist() == SAMPLES


def test_long_format_is_not_transposed_in_prediction(write):
    data = load_views(write("rna.txt", format_transposed(RNA)), samples="columns")
    long = RNA.reset_index(names="tube").melt("tube", var_name="gene")[["gene", "tube", "value"]]
    with pytest.raises(DataError, match="lacks 4 of the model's columns"):
        load_views(write("rna.txt", format_tsv(long)), like=data)

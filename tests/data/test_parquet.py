import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from files import model, read, shades, shard, write

import feint
from feint.data.files import open_source


def test_shards_are_one_data_set(tmp_path):
    for number in range(2):
        rows = range(100 * number, 100 * number + 100)
        shard(tmp_path / f"test-0000{number}-of-00002.parquet", rows, [row % 3 for row in rows])
    assert shades(read(tmp_path)) == list(range(200))
    shard(tmp_path / "train-00000-of-00001.parquet", [1], [1])
    assert len(read(tmp_path)) == 200 and open_source(str(tmp_path), train=True).names == ["1.png"]
    shard(tmp_path / "validation" / "0000.parquet", [3], [1])
    with pytest.raises(feint.InputError, match=r"test, train, validation; .* --split"):
        read(tmp_path)
    assert open_source(str(tmp_path), split="validation").names == ["3.png"]
    shard(tmp_path / "french" / "test-0.parquet", [3], [1])
    with pytest.raises(feint.InputError, match=r"several data sets.*french/test\*"):
        read(tmp_path)
    sample = read(tmp_path / "test*.parquet", limit=20)
    assert shades(sample) == sample.indices.tolist() and sample.labels.tolist() == (sample.indices % 3).tolist()


@pytest.mark.parametrize(
    ("labels", "names", "classifier", "expected"),
    [
        ([0, 1], ["cow", "ant"], model(3, ["ant", "bee", "cow"]), [2, 0]),
        ([0, 2], ["cow", "bee", "ant"], model(3), [0, 2]),
        ([0, 1], ["n03445777", "goldfish"], model(1000), [574, 1]),
        ([2, 1], ["a", "b", "c"], model(3, ["LABEL_0", "LABEL_1", "LABEL_2"]), [2, 1]),
        (["Cow", "ant"], None, model(3, ["ant", "bee", "cow"]), [2, 0]),
        ([-1, -1], ["cow", "ant"], model(3), None),
    ],
)
def test_the_data_sets_own_names_decide_where_the_model_knows_them(tmp_path, labels, names, classifier, expected):
    found = read(shard(tmp_path / "a.parquet", [5, 6], labels, names, ("img", "fine_label")), classifier).labels
    assert (None if found is None else found.tolist()) == expected


def test_a_cell_may_name_a_file_or_be_damaged(tmp_path):
    write(tmp_path / "a.png", 9)
    cells = [{"bytes": None, "path": "a.png"}, {"bytes": b"text", "path": "b.png"}, None]
    pq.write_table(pa.table({"image": cells, "label": [0, 1, 2]}), tmp_path / "a.parquet")
    batch = read(tmp_path / "a.parquet")
    assert shades(batch)[0] == 9 and list(map(bool, batch.errors)) == [False, True, True]


def test_a_table_among_images_is_passed_over(tmp_path):
    write(tmp_path / "1" / "a.png", 9)
    shard(tmp_path / "notes.parquet", [1], [0])
    assert shades(read(tmp_path)) == [9]


def test_bad_files_name_the_cause(tmp_path):
    whole = shard(tmp_path / "gap.parquet", [1, 2], [0, None]).read_bytes()
    shard(tmp_path / "class.parquet", [1, 2], [0, 7])
    (tmp_path / "short.parquet").write_bytes(whole[:-20])
    pq.write_table(pa.table({"text": ["a"]}), tmp_path / "text.parquet")
    causes = {
        "gap": "Row 2 .* no label",
        "class": "Row 2 .* class 7",
        "short": "as Parquet",
        "text": "column of images",
    }
    for name, cause in causes.items():
        with pytest.raises(feint.InputError, match=cause):
            read(tmp_path / f"{name}.parquet")

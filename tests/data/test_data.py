"""Every form of DATA."""

import gzip
import json
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from files import model, read, shades, write
from PIL import Image
from torch import nn

import feint
from feint.data import limits
from feint.data.classes import imagenet_names, read_classes
from feint.data.files import open_source
from feint.data.images import UnreadableImage, read_image
from feint.runs.config import data_set


@pytest.mark.parametrize(
    ("folders", "classifier", "expected"),
    [
        (["0", "1", "10", "2"], model(11), [0, 1, 10, 2]),
        (["Dog", "sea_lion"], model(3, ["sea lion", "cat", "dog"]), [2, 0]),
        (["n01443537", "n02123045", "n03445777"], model(1000), [1, 281, 574]),
        (["goldfish", "golf ball", "tabby cat"], model(1000, imagenet_names()), [1, 574, 281]),
        (["n01443537", "n02123045"], model(1001, ["background", *imagenet_names()]), [2, 282]),
        (["n01443537", "n02123045"], model(2, ["n02123045 tabby, tabby cat", "n01443537 goldfish"]), [1, 0]),
        (["bus", "test tube", "train"], model(3), [0, 1, 2]),
        (["invalid", "valid"], model(2), [0, 1]),
        (["ant", "bee", "cow"], model(3), [0, 1, 2]),
        (["1", "2"], model(2, ["2", "1"]), [1, 0]),
    ],
)
def test_class_folders_are_mapped_by_number_or_name(tmp_path, folders, classifier, expected):
    for shade, folder in enumerate(folders):
        write(tmp_path / folder / "a.PNG", shade)
    for junk in (".DS_Store", "README.md", f"{folders[0]}/Thumbs.db", f"{folders[0]}/._a.png", "__MACOSX/a.png"):
        write(tmp_path / junk)
    batch = read(tmp_path, classifier)
    assert dict(zip(shades(batch), batch.labels.tolist(), strict=True)) == dict(enumerate(expected))


@pytest.mark.parametrize(
    ("folders", "classifier", "message"),
    [
        (["ant", "bee"], model(3), "--classes"),
        (["ant", "bee"], model(2, ["bee", "wasp"]), "does not have"),
        (["test", "train", "unsorted"], model(3), "look like splits"),
        (["1", "3"], model(3), "numbered 0 to 2"),
        (["crane"], model(1000, imagenet_names()), r"\[134, 517\]"),
    ],
)
def test_folders_that_cannot_be_mapped_are_refused(tmp_path, folders, classifier, message):
    for folder in folders:
        write(tmp_path / folder / "a.png")
    with pytest.raises(feint.InputError, match=message):
        read(tmp_path, classifier)


@pytest.mark.parametrize(
    "text",
    [
        "filename,label\nimg/a.png,2\nimg/é b.png,0\n",
        "\ufeffFile Name;Label\r\nimg\\a.png;2\r\n\r\n;\r\nimg/é b.png;0",
        'Test set, March\n\nlabel\tnote\tpath\n2.0\t"x, y"\timg/a.png\n0\t\timg/é b.png\n',
        "FILENAME,LABEL\nIMG/A.PNG,2\nImg/É B.png,0\n",
        "filename,label\nimg/a.png,2\nfilename,label\n./img/é b.png,00\n",
        "filename,label\nimg/a.png,2.000000000000000000e+00\nimg/é b.png,0E+00\n",
        "image_id,prediction,label\nimg/a.png,1,2\nimg/é b.png,1,0\n",
        "Run 3, March\nphoto,prediction,ground truth\nimg/a.png,1,2\nimg/é b.png,1,0\n",
        "id,name,label\na,Ann,2\né b,Bo,0\n",
        "id,photo,label\n1,a.png,2\n2,é b.png,0\n",
        "image_id,cow,bee,ant\na,1.0,0,0\né b,0,0,1\n",
        ",file,label_2,label_0\n0,a.png,True,False\n1,é b.png,False,True\n",
        "file,class_id,class_name\na.png,2,cow\né b.png,0,ant\n",
        'file,label,note\na.png,2,"big, old,\nand grey"\né b.png,0,"5" wide\n',
        "My images\nimg/a.png,2,1\nimg/é b.png,0,1\n",
        "img/a.png, 2\nimg/é b.png, 0\n",
        "sep=;\nfilename;class\nimg/a.png;COW\nimg/é b.png;ant\n",
        unicodedata.normalize("NFD", ",filename,label,\n0,img/a.png,2,\n1,img/é b.png,0,\n"),
    ],
)
def test_labels_tables_as_people_save_them(tmp_path, text):
    write(tmp_path / "img/a.png", 10)
    write(tmp_path / "img/é b.png", 20)
    (tmp_path / "labels.csv").write_bytes(text.encode())
    batch = read(tmp_path / "labels.csv", model(3, ["ant", "bee", "cow"]))
    assert (shades(batch), batch.labels.tolist()) == ([10, 20], [2, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"filename,label\na.png,1\na.png,\n", "Line 3 .* has no label"),
        (b"filename,label\na.png,1\n\na.png,7\n", "Line 4 .* is class 7"),
        (b"filename,label\na.png,1,2\n", "Line 2 .* more cells"),
        (b"filename,answer\na.png,1\n", "no label column"),
        (b"filename,label\na.png,1\na.png,2\n", "Line 3 .* a second class. Line 2"),
        (b"filename,label,Label\na.png,1,2\n", "Line 1 .* two columns"),
        (b"filename,label\n", "lists no images"),
        (b"filename,label\nb.png,1\n", "b.png.*no such file"),
        ("filename,label\né.png,1\n".encode("latin-1"), "not UTF-8"),
        (b"", "no header"),
        (b"photo,guess,answer\na.png,1,2\n", "Line 1 .* no label column"),
        (b"file,label,true_label\na.png,1,2\na.png,1,1\n", "both 'label' and 'true_label'"),
        (b"file,ant,bee\na.png,1,1\n", "a single 1"),
        (b"a.png,0,1\n", "needs a header"),
        (b"a.png,2,2\n", "needs a header"),
        (b"a.png,0,0,1\n", "needs a header"),
        (b'file,label,note\na.png,1,\na.png,1,"big one\na.png,1,\n', "Line 3 .* quote"),
        (b'id,label,note\na,1,"big one\na,1,\na,1,5"\na,1,\n', "Line 2 .* quote"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, content, message):
    write(tmp_path / "a.png")
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(feint.InputError, match=message):
        read(tmp_path / "labels.csv")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "form",
    [lambda x: x, lambda x: x.transpose(0, 3, 1, 2), lambda x: x / 255, np.asfortranarray, lambda x: x.astype(int)],
)
def test_npz_in_any_layout(tmp_path, save, form):
    pixels = np.random.default_rng(0).integers(256, size=(9, 5, 5, 3), dtype=np.uint8)
    save(tmp_path / "d.npz", x=form(pixels), y=np.arange(9) % 3)
    batch = read(tmp_path / "d.npz", model(3, list("abc")), limit=4)
    assert torch.allclose(batch.images, torch.tensor(pixels).permute(0, 3, 1, 2)[batch.indices] / 255)
    assert torch.equal(batch.labels, batch.indices % 3) and len(batch) == 4


def test_bad_npz_files(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.zeros((1, 4, 4)), y=np.array([{}], dtype=object))
    np.savez(tmp_path / "keys.npz", a=np.zeros((1, 4, 4)))
    np.savez(tmp_path / "range.npz", x=np.full((1, 4, 4), -2.0))
    (tmp_path / "page.npz").write_text("<html>")
    for name, message in (("objects", "plain arrays"), ("keys", "`x`"), ("range", "--mean"), ("page", "plain arrays")):
        with pytest.raises(feint.InputError, match=message):
            read(tmp_path / f"{name}.npz")


def test_a_named_set_is_read_through_torchvision(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 2, 4, 4) + bytes([7] * 16 + [9] * 16))
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 2) + bytes([2, 1]))
    (batch,) = data_set(open_source("mnist", tmp_path), model(channels=1)).batches()
    assert (shades(batch), batch.labels.tolist()) == ([7, 9], [2, 1])


def test_limit_is_a_seeded_sample_from_every_class(tmp_path):
    for index in range(60):
        write(tmp_path / str(index // 20) / f"{index}.png")
    first, again, other = (read(tmp_path, limit=15, seed=seed) for seed in (0, 0, 1))
    assert set(first.labels.tolist()) == {0, 1, 2}
    assert torch.equal(first.indices, again.indices) and not torch.equal(first.indices, other.indices)


def test_mixed_sizes_need_a_size(tmp_path):
    write(tmp_path / "a.png")
    write(tmp_path / "b.png", size=(5, 4))
    with pytest.raises(feint.InputError, match="--size"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("image", "suffix", "colour"),
    [
        (Image.new("L", (2, 2), 90), "png", (90, 90, 90)),
        (Image.new("I;16", (2, 2), 90 * 257), "png", (90, 90, 90)),
        (Image.new("I;16B", (2, 2), 90 * 257), "tif", (90, 90, 90)),
        (Image.new("RGB", (2, 2), (10, 200, 30)).quantize(), "gif", (10, 200, 30)),
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "webp", (255, 255, 255)),
        (Image.new("LA", (2, 2), (0, 51)), "png", (204, 204, 204)),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "tif", (0, 255, 255)),
    ],
)
def test_colour_modes_read_as_a_viewer_shows_them(tmp_path, image, suffix, colour):
    image.save(tmp_path / f"a.{suffix}")
    assert tuple(read_image(tmp_path / f"a.{suffix}", None, 3)[:, 0, 0].tolist()) == colour


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the top row of the file is the right-hand side of the picture
    Image.fromarray(np.array([[1, 2, 3], [4, 5, 6]], np.uint8)).save(tmp_path / "a.png", exif=exif)
    assert read_image(tmp_path / "a.png", None, 1)[0].tolist() == [[4, 1], [5, 2], [6, 3]]


def test_an_image_over_the_limit_or_of_another_kind_is_unreadable(tmp_path, monkeypatch):
    write(tmp_path / "a.png")
    (tmp_path / "b.png").write_bytes(gzip.compress(b"text"))
    monkeypatch.setattr(limits, "MOST_PIXELS", 15)
    for name, message in (("a.png", "over the limit"), ("b.png", "not one of")):
        with pytest.raises(UnreadableImage, match=message):
            read_image(tmp_path / name, None, 3)


def test_a_tables_images_may_lie_in_one_subfolder(tmp_path):
    write(tmp_path / "train_images/train/1.png", 10)
    write(tmp_path / "test_images/1.png", 20)
    for name in ("train.csv", "all.csv"):
        (tmp_path / name).write_text("id,label\n1,2\n")
    assert shades(read(tmp_path / "train.csv")) == [10]
    with pytest.raises(feint.InputError, match=r"could be test_images/1\.png or train_images"):
        read(tmp_path / "all.csv")


def test_the_command_takes_the_label_and_not_the_prediction(cli, fashion):
    rows = ["image_id,prediction,label"]
    for index, (image, label) in enumerate(zip(fashion[0][:4], fashion[1].tolist(), strict=False)):
        Image.fromarray((image[0] * 255).round().numpy().astype(np.uint16) * 16).save(f"{index}.png")
        rows.append(f"{index},{(label + 1) % 10},{label}")
    Path("labels.csv").write_text("\n".join(rows))
    words = "attack", "demo:standard", ".", "--attack", "fgsm", "--eps", "0", "--out", "out"
    status, printed = cli(*words)
    assert status == 2 and "0 to 4080" in printed and "--pixel-range" in printed
    assert cli(*words, "--pixel-range", "0,4080")[0] == 0
    assert json.loads(Path("out/result.json").read_text())["clean_accuracy"] == 1


def save_splits(path, **splits):
    """Each split's images have its shade, and it has as many of them."""
    arrays = {}
    for keys, shade in splits.items():
        images, labels = keys.split("__")
        arrays |= {images: np.full((shade, 4, 4), shade, np.uint8), labels: np.arange(shade)[:, None] % 2}
    np.savez(path, **arrays)
    return path


@pytest.mark.parametrize(
    "keys",
    [
        ("x_train__y_train", "x_test__y_test"),
        ("train_images__train_labels", "val_images__val_labels"),
        ("trainX__trainY", "Xtest__Ytest"),
        ("x_train__y_train", "x__label"),
    ],
)
def test_the_splits_of_an_npz(tmp_path, keys):
    path = save_splits(tmp_path / "d.npz", **dict(zip(keys, (3, 2), strict=True)))
    batch = read(path)
    assert (shades(batch), batch.labels.tolist()) == ([2, 2], [0, 1])
    assert open_source(str(path), train=True).labels == ["0", "1", "0"]


@pytest.mark.parametrize("keys", ["x__digit", "x__target", "x_test__y"])
def test_an_array_that_may_hold_labels_is_not_passed_over(tmp_path, keys):
    with pytest.raises(feint.InputError, match="may hold the labels"):
        read(save_splits(tmp_path / "d.npz", **{keys: 2}))


@pytest.mark.parametrize("data", ["d.npz", "d"])
def test_training_learns_from_one_split_and_audits_another(cli, data):
    save_splits("d.npz", x_train__y_train=12, x_val__y_val=3, x_test__y_test=2)
    for split, count in (("Train", 12), ("val", 3), ("test", 2)):
        for index in range(count):
            write(Path("d", split, str(index % 2), f"{index}.png"), count)
    words = "train", "new:mlp", data, "-m", "standard", "--epochs", "1", "--eps", "1/255", "--out", "d/out"
    for more, message in (((), "--split NAME"), (("--split", "train"), "DATA itself"), (("--split", "x"), "no split")):
        status, printed = cli(*words, *more)
        assert status == 2 and message in printed
    assert cli(*words, "--split", "val")[0] == 0
    result = json.loads(Path("d/out/result.json").read_text())
    assert result["images"] == 3 and result["trained_on"] > 10
    assert shades(read(data, split="test")) == [2, 2]


def test_feints_own_output_is_passed_over(tmp_path):
    write(tmp_path / "a.png", 10)
    write(tmp_path / "out/adversarial/a.png", 20)
    (tmp_path / "out/run.json").write_text("{}")
    assert (shades(read(tmp_path)), shades(read(tmp_path / "out/adversarial"))) == ([10], [20])


def save_values(folder, form, values):
    """From (N, 4, 4). Pillow cannot write colour or alpha in 16 bits."""
    if form == "npz":
        np.savez(folder / "d.npz", x=values)
        return folder / "d.npz"
    for index, image in enumerate(values):
        if form in ("png", "tif"):
            Image.fromarray(image).save(folder / f"{index}.{form}")
            continue
        colours = [image] * (1 if form == "LA" else 3) + [np.full_like(image, 65535)] * form.endswith("A")
        rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in np.stack(colours, 2))
        header = struct.pack(">2I5B", 4, 4, 16, {"RGB": 2, "LA": 4, "RGBA": 6}[form], 0, 0, 0)
        chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
        body = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
        (folder / f"{index}.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    return folder


@pytest.mark.parametrize(
    ("form", "dtype", "low", "high"),
    [
        *((form, np.uint16, 0, 4095) for form in ("png", "RGB", "RGBA", "LA", "npz")),
        ("tif", np.uint16, 0, 255),
        ("tif", np.int32, 0, 255),
        ("tif", np.float32, 0, 255),
        ("tif", np.float32, -1, 1),
        ("npz", np.float64, -1, 1),
        ("npz", np.int16, -1000, 3000),
    ],
)
def test_a_range_that_is_in_doubt_must_be_stated(tmp_path, form, dtype, low, high):
    values = low + (high - low) * np.array([0.6, 1, 0])[:, None, None] * np.ones((4, 4))
    path = save_values(tmp_path, form, values.astype(dtype))
    with pytest.raises(feint.InputError, match=f"from {low} to {high}, .*--pixel-range"):
        read(path, limit=1)
    assert shades(read(path, pixel_range=(low, high))) == [153, 255, 0]
    with pytest.raises(feint.InputError, match="outside --pixel-range"):
        read(path, pixel_range=(low, high / 2))


def test_a_dark_image_is_read_on_the_scale_of_its_neighbours(tmp_path):
    save_values(tmp_path, "png", np.array([257, 65535], np.uint16)[:, None, None] * np.ones((4, 4), np.uint16))
    assert shades(read(tmp_path)) == [1, 255]
    with pytest.warns(UserWarning, match="257 to 257.*--pixel-range"):
        assert shades(read(tmp_path / "0.png")) == [1]


def test_an_exif_tag_of_an_unusual_type_does_no_harm(tmp_path):
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    Image.new("L", (3, 2)).save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4))
    assert read_image(tmp_path / "a.jpg", None, 1).shape == (1, 3, 2)


def test_the_data_decides_the_channels_that_the_model_does_not_show(tmp_path):
    classifier = feint.Classifier(nn.Flatten(), geometry=feint.Geometry(None, (2, 2), (2, 2)))
    Image.new("L", (4, 4)).save(tmp_path / "a.png")
    assert read(tmp_path, classifier).images.shape == (1, 1, 2, 2)
    assert read(save_values(tmp_path, "npz", np.ones((1, 4, 4))), classifier).images.shape == (1, 1, 2, 2)
    write(tmp_path / "b.png")
    assert read(tmp_path, classifier).images.shape == (2, 3, 2, 2)


@pytest.mark.parametrize(
    "text",
    [
        "ant\nbee, wasp",
        "\ufeffClass name\r\nant\r\n\r\nbee, wasp\r\n\r\n",
        'id,name\n1,"bee, wasp"\n0,ant\n',
        "0: ant\n1: bee, wasp",
    ],
)
def test_a_list_of_classes(tmp_path, text):
    (tmp_path / "classes.txt").write_bytes(text.encode())
    assert read_classes(tmp_path / "classes.txt") == ["ant", "bee, wasp"]


@pytest.mark.parametrize("names", ["abcdefghi", ["Our clothes", *"abcdefghij"]])
def test_names_for_another_number_of_classes_are_refused(cli, names):
    Path("classes.txt").write_text("\n".join(names))
    np.savez("d.npz", x=np.zeros((2, 28, 28)), y=[0, 1])
    status, printed = cli("audit", "demo:standard", "d.npz", "--classes", "classes.txt")
    assert status == 2 and f"{len(names)} names, but the model has 10 classes" in printed

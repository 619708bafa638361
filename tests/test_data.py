"""Every form of DATA."""

import gzip
import struct
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import feint
from feint.io import limits
from feint.io.classes import imagenet_names
from feint.io.datasets import DataSet, open_source
from feint.io.images import UnreadableImage, read_image


def model(classes=3, names=None, channels=3):
    network = nn.Sequential(nn.Conv2d(channels, 1, 1), nn.Flatten(), nn.Linear(16, classes))
    return feint.Classifier(network, class_names=names)


def write(path, shade=0, size=(4, 4)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (shade,) * 3).save(path, "PNG")


def read(path, classifier=None, **options):
    (batch,) = DataSet(open_source(str(path)), classifier or model(), **options).batches()
    return batch


def shades(batch):
    return (batch.images[:, 0, 0, 0] * 255).round().int().tolist()


@pytest.mark.parametrize(
    ("folders", "classifier", "expected"),
    [
        (["0", "1", "10", "2"], model(11), [0, 1, 10, 2]),
        (["Dog", "sea_lion"], model(3, ["sea lion", "cat", "dog"]), [2, 0]),
        (["n01443537", "n02123045", "n03445777"], model(1000), [1, 281, 574]),
        (["goldfish", "golf ball", "tabby cat"], model(1000, imagenet_names()), [1, 574, 281]),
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
    (batch,) = DataSet(open_source("mnist", tmp_path), model(channels=1)).batches()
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

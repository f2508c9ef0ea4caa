"""Image folders as people really keep them."""

import io
import os
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from stepsafe import BadInput
from stepsafe.storage.backends import open_files
from stepsafe.storage.errors import AttemptFailed
from stepsafe.storage.job import Job
from stepsafe.tasks.inputs.fetch import Source
from stepsafe.tasks.recipes import diffusion
from stepsafe.tasks.recipes.images import ImageFiles
from stepsafe.tasks.recipes.samples import ImageFolder
from stepsafe.tasks.specs.train import DiffusionParameters


def png(colour):
    data = io.BytesIO()
    Image.new("RGB", (4, 4), colour).save(data, "PNG")
    return data.getvalue()


def write(folder, files):
    for name, data in files.items():
        open_files(folder).publish(name, data.encode() if isinstance(data, str) else data)
    return str(folder)


def dataset(folder, side=4, **options):
    return ImageFolder(ImageFiles(str(folder)), DiffusionParameters(data=str(folder)), side, **options)


def colours(sample):
    return ((sample["picture"] + 1) * 127.5).round().permute(1, 2, 0)


def test_mixed_sizes_modes_and_suffixes_give_the_same_grey(tmp_path):
    grey = Image.new("RGB", (31, 9), (128, 128, 128))
    pictures = {
        "a.JPG": grey,
        "b.jpeg": grey.convert("CMYK"),
        "c.png": grey.convert("L").resize((2, 3)),
        "d.gif": grey.quantize(),
        "e.tiff": Image.fromarray(np.full((5, 5), 128 * 257, np.uint16)),
        "f.png": Image.new("RGBA", (8, 8), (0, 0, 0, 127)),
        "deep/er/g.WebP": grey,
    }
    (tmp_path / "deep/er").mkdir(parents=True)
    for name, picture in pictures.items():
        picture.save(tmp_path / name)
    strays = ["Thumbs.db", ".DS_Store", "._a.JPG", "notes.md", "__MACOSX/a.JPG", ".ipynb_checkpoints/a.png"]
    write(tmp_path, dict.fromkeys(strays, b"not an image"))
    os.symlink(tmp_path, tmp_path / "deep/loop")
    data = dataset(tmp_path)
    assert set(data.listing()) == set(pictures)
    for name in pictures:
        assert colours(data[name]).shape == (4, 4, 3)
        assert (colours(data[name]) - 128).abs().max() <= 2, name


def test_a_photo_is_turned_as_its_exif_says(tmp_path):
    upright = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(4, 4, 3))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "photo.png", exif=exif)
    assert colours(dataset(tmp_path)["photo.png"]).tolist() == np.asarray(upright).tolist()


def test_crops_and_flips_follow_the_seed(tmp_path):
    Image.fromarray(np.arange(0, 240, 5, dtype=np.uint8).reshape(4, 12)).save(tmp_path / "wide.png")

    def first_rows(**options):
        data = ImageFolder(ImageFiles(str(tmp_path)), DiffusionParameters(data=".", **options), 4, channels=1)
        return [tuple(colours(torch.manual_seed(seed) and data["wide.png"])[0, :, 0].tolist()) for seed in range(8)]

    assert set(first_rows()) == {(20, 25, 30, 35)}
    assert set(first_rows(random_flip=True)) == {(20, 25, 30, 35), (35, 30, 25, 20)}
    assert len(set(first_rows(random_crop=True))) > 3
    assert first_rows(random_crop=True) == first_rows(random_crop=True)


@pytest.mark.parametrize(("name", "data"), [("cut.png", png("red")[:45]), ("empty.jpg", b""), ("phone.HEIC", b"ftyp")])
def test_an_unreadable_image_is_named(name, data, tmp_path):
    with pytest.raises(BadInput, match=f"Cannot read {tmp_path}/sub/{name}"):
        ImageFiles(write(tmp_path, {"good.png": png("red"), f"sub/{name}": data}))


def test_missing_and_empty_folders(tmp_path):
    for url in (f"{tmp_path}/absent", f"{tmp_path}/absent.zip", "memory://absent"):
        with pytest.raises(BadInput, match="no folder of images"):
            ImageFiles(url)
    with pytest.raises(BadInput, match="holds no images"):
        ImageFiles(write(tmp_path, {"notes.txt": "x"}))


def test_classes_are_in_numeric_order_and_fixed(tmp_path):
    folder = write(tmp_path, {f"{name}/a.png": png("red") for name in ("10", "2", "1")})
    assert ImageFiles(folder).classes() == ["1", "2", "10"]
    assert dataset(folder, classes=["1", "2", "10"])["10/a.png"]["label"] == 2
    with pytest.raises(BadInput, match="did not start with: 10"):
        dataset(folder, classes=["1", "2"])
    with pytest.raises(BadInput, match=r"Move loose\.png"):
        ImageFiles(write(folder, {"loose.png": png("red")})).classes()


def test_a_remote_folder_is_downloaded_once_and_edits_are_seen(any_url, monkeypatch):
    write(any_url, {"a.png": png("red"), "b/c.png": png("blue"), "a.txt": "cat"})
    before = dataset(any_url).listing()
    assert ImageFiles(any_url).captions("x")["a.png"] == "cat"
    write(any_url, {"b/c.png": png("lime"), "a.txt": "dog"})
    fetched, local = [], Source.local
    monkeypatch.setattr(Source, "local", lambda self: fetched.append(self.name) or local(self))
    data = dataset(any_url)
    assert colours(data["a.png"])[0, 0].tolist() == [255, 0, 0]
    assert colours(data["b/c.png"])[0, 0].tolist() == [0, 255, 0]
    assert fetched == (["c.png"] if "://" in str(any_url) else [])
    assert [name for name, version in data.listing().items() if version != before[name]] == ["b/c.png"]
    assert ImageFiles(any_url).captions("x")["a.png"] == "dog"


def test_a_zip_or_a_copy_of_a_folder_is_the_same_data(tmp_path):
    folder = write(tmp_path / "photos", {"cat/a.png": png("red"), "dog/a.png": png("blue")})
    inside = shutil.make_archive(tmp_path / "inside", "zip", folder)
    around = shutil.make_archive(tmp_path / "around", "zip", tmp_path, "photos")
    copied = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    for other in (inside, around, copied):
        assert dataset(other).listing() == dataset(folder).listing()
        assert colours(dataset(other)["dog/a.png"])[0, 0].tolist() == [0, 0, 255]


def test_an_edit_in_mid_attempt_is_never_trained_on_silently(tmp_path):
    data = dataset(write(tmp_path, {"a.png": png("red")}))
    write(tmp_path, {"a.png": png("blue")})
    with pytest.raises(AttemptFailed, match=r"a\.png was changed"):
        data["a.png"]


CAPTIONS = {"café.png": 'a "red" café, at night', "sub/b.JPG": "blue"}


@pytest.mark.parametrize(
    "files",
    [
        {"café.txt": '\ufeffa "red" café,\r\nat night\r\n', "sub/b.JPG.TXT": "blue".encode("utf-16")},
        {"café.caption": 'a "red" café, at night', "sub/b.txt": "blue", "sub/b.caption": "second choice"},
        {"metadata.csv": 'file_name,text\ncafé.png,"a ""red"" café, at night"\n./sub/b.JPG,blue\n'},
        {
            "Metadata.CSV": "Photos\r\n\r\nCaption; File Name\r\n"
            '"a ""red"" café, at night";café.png\r\n;\r\nblue;sub\\B.jpg'.encode("cp1252")
        },
        {
            "metadata.jsonl": unicodedata.normalize(
                "NFD", '{"file_name": "café.png", "text": "a \\"red\\" café, at night"}'
            ),
            "sub/metadata.jsonl": '\n{"file_name": "b.JPG", "prompt": "blue", "score": 3}\n',
        },
    ],
)
def test_captions_as_people_save_them(files, tmp_path):
    assert ImageFiles(write(tmp_path, dict.fromkeys(CAPTIONS, png("red")) | files)).captions(None) == CAPTIONS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metadata.csv", "file_name,text\na.png,red, at night", "line 2: this row has too many cells"),
        ("metadata.csv", "a.png,red", "no header"),
        ("metadata.csv", "file_name,text\na.png,red\na.png,blue", "line 3: a.png already has another caption"),
        ("metadata.csv", "file_name,text,caption\na.png,red,blue", "text and caption could each be"),
        ("metadata.jsonl", '{"file_name": "a.png", "text": ["red"]}', "line 1.*one piece of text"),
        ("metadata.jsonl", '\n{"file_name": "a.png",', "line 2: not valid JSON"),
        ("other.txt", "red", "no caption: a.png"),
    ],
)
def test_unclear_captions_name_the_line(name, text, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        ImageFiles(write(tmp_path, {"a.png": png("red"), name: text})).captions(None)


def test_the_prompt_fills_in_and_stray_rows_are_reported(tmp_path, caplog):
    files = {"a.png": png("red"), "b.png": png("red"), "metadata.csv": "file_name,text\na.png,red\ntypo.png,blue"}
    assert ImageFiles(write(tmp_path, files)).captions("a photo") == {"a.png": "red", "b.png": "a photo"}
    assert "typo.png (line 3)" in caplog.text


def test_masks_are_left_out_and_photos_of_masks_are_not(tmp_path, caplog):
    pictures = dict.fromkeys(["a.png", "images/b.jpg", "face.png", "face_mask.png", "masks/a.png"], png("red"))
    pictures["ski-mask.png"] = png("black")
    masks = dict.fromkeys(["a-masklabel.png", "a_mask.png", "masks/b.png"], png("white"))
    files = ImageFiles(write(tmp_path, pictures | masks | {"a-condlabel.png": png("red")}))
    assert set(dataset(tmp_path).listing()) == set(pictures)
    files.report(DiffusionParameters(data="."))
    assert "a-condlabel.png, a-masklabel.png, a_mask.png, masks/b.png." in caplog.text


def test_repeat_folders_count_only_when_asked(tmp_path, caplog):
    write(tmp_path, {"img/3_fox/a.png": png("red"), "1_owl/2_b.png": png("blue"), "0_off/c.png": png("lime")})
    files, plain, asked = (
        ImageFiles(str(tmp_path)),
        *(DiffusionParameters(data=".", repeats=on) for on in (None, "folder_names")),
    )
    files.report(asked)
    assert not caplog.text
    files.report(plain)
    assert "repeats: folder_names: 0_off, img/3_fox." in caplog.text
    assert list(ImageFolder(files, plain, 4).listing()) == files.names
    data = ImageFolder(files, asked, 4)
    assert [colours(data[key])[0, 0].tolist() for key in data.listing()] == [[0, 0, 255], *[[255, 0, 0]] * 3]
    named = ImageFolder(files, DiffusionParameters(data=".", repeats={"img/": 2, "1_owl": 0}), 4)
    assert list(named.listing()) == ["0_off/c.png", "img/3_fox/a.png", "img/3_fox/a.png//2"]
    with pytest.raises(BadInput, match='Did you mean "1_owl"'):
        ImageFolder(files, DiffusionParameters(data=".", repeats={"owl": 2}), 4)
    with pytest.raises(BadInput, match="Rename 2024_trip"):
        ImageFolder(ImageFiles(write(tmp_path, {"2024_trip/a.png": png("red")})), asked, 4)


def test_a_job_of_release_0_1_keeps_its_pictures_and_captions(tmp_path, caplog):
    bear = "белый медведь на льдине"
    files = dict.fromkeys(["a.png", "b.png", "c.png", "a-masklabel.png"], png("white"))
    files |= {"a.caption": "a fox", "b.txt": bear.encode("cp1251"), "c.txt": bear}
    settings = DiffusionParameters(data=write(tmp_path / "data", files))
    old, new = Job(tmp_path / "old"), Job(tmp_path / "new")
    old.identify("train", {})
    new.identify("train", {}, lambda: diffusion.resolve(settings.model_dump()))

    assert ImageFiles.of(new, settings).captions("x") == {"a.png": "a fox", "b.png": bear, "c.png": bear}
    assert "Windows-1251" in caplog.text
    assert "reads differently" not in caplog.text
    begun, garbled = ImageFiles.of(old, settings), bear.encode("cp1251").decode("cp1252")
    assert begun.captions("x") == {"a-masklabel.png": "x", "a.png": "x", "b.png": garbled, "c.png": bear}
    begun.report(settings)
    assert "default captions: a.png, b.png." in caplog.text
    assert "as pictures: a-masklabel.png." in caplog.text

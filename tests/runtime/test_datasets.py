import pytest
from PIL import Image

from edge_adapt import files
from edge_adapt.datasets import Sample, read_dataset
from edge_adapt.errors import EdgeAdaptError


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.fixture
def expected(tmp_path):
    touch(tmp_path, "cat/a b.JPG", "chèvre/2.png")
    return [Sample(tmp_path / "cat/a b.JPG", "cat"), Sample(tmp_path / "chèvre/2.png", "chèvre")]


def test_litter_is_never_an_image_or_a_class(tmp_path, expected, caplog):
    touch(
        tmp_path,
        "cat/._x.jpg",
        ".DS_Store",
        "cat/Thumbs.db",
        ".ipynb_checkpoints/x.jpg",
        "__MACOSX/x.jpg",
        "cat/notes.doc",
    )
    assert read_dataset(tmp_path) == expected
    assert caplog.messages == [f"skipped {tmp_path / 'cat/notes.doc'}: not an image"]


def test_an_image_is_found_whatever_its_extension(tmp_path):
    for name in ("a.dat", "b", "c.mjpg"):
        Image.new("RGB", (8, 8)).save(tmp_path / name, "jpeg")
    assert [path.name for path in files.images_in(tmp_path)] == ["a.dat", "b"]


def test_a_macos_folder_name_equals_the_typed_one(tmp_path):
    touch(tmp_path, "che\u0300vre/1.png")
    assert read_dataset(tmp_path)[0].label == "chèvre"


def test_folders_are_read_in_natural_order_and_loops_end(tmp_path):
    touch(tmp_path, "f10.jpg", "F2.jpg", "f1.jpg")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert [path.name for path in files.images_in(tmp_path)] == ["f1.jpg", "F2.jpg", "f10.jpg"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "cat/a b.JPG\nchèvre/2.png"),
        ("a.txt", '\ufeff# mine\r\n"cat\\a b.JPG" \r\n\r\nchèvre\\2.png\r\n'),
        ("a.csv", "cat/a b.JPG,cat\nchèvre/2.png,chèvre\n"),
        ("a.csv", "\ufeffPath;Label\r\ncat\\a b.JPG;cat\r\n;\r\nchèvre/2.png; chèvre \r\n"),
        ("a.csv", 'Survey, 2026\n\nid,Class,File name\n1,cat,"cat/a b.JPG"\n2,chèvre,chèvre/2.png\n'),
        ("a.CSV", "sep=;\nlabel;path;\ncat;cat/a b.JPG;\nchèvre;chèvre/2.png;\n"),
        ("a.tsv", "photo\tanimal\ncat/a b.JPG\tcat\nchèvre/2.png\tchèvre\n"),
    ],
)
def test_lists_and_tables_as_people_save_them(tmp_path, expected, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_dataset(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"cat/a b.JPG,cat,dog\n", "header that names"),
        ("a.csv", b"path,label\ncat/a b.JPG,cat\nx.png,\n", "row 3: x.png has no label"),
        ("a.txt", "cat/a b.JPG".encode("utf-16"), "not UTF-8"),
        ("a.txt", "cat/a b.JPG".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", b"elsewhere/1.jpg", "none of the images"),
        ("a.txt", b"", "no labelled images"),
    ],
)
def test_an_unclear_file_names_its_fault(tmp_path, expected, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(EdgeAdaptError, match=message):
        read_dataset(tmp_path / name)


def test_an_empty_class_folder_is_named(tmp_path, expected):
    (tmp_path / "dog").mkdir()
    with pytest.raises(EdgeAdaptError, match="dog holds no images"):
        read_dataset(tmp_path)

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from rlstash.errors import StorageError
from rlstash.storage import Folder, locate, locate_file


def test_a_path_is_made_absolute_and_nothing_is_created(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for location in ("runs/a", "runs/a/", Path("runs/a"), "~/runs/a", "./runs//b/../a", tmp_path / "runs/a"):
        assert isinstance(locate(location), Folder)
        assert locate(location).url == str(tmp_path / "runs/a")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
@pytest.mark.parametrize(("given", "normal"), [("b", "b"), ("b/", "b"), ("b/x/y/", "b/x/y"), ("b//x/./y", "b/x/y")])
def test_a_url_is_normalised(scheme, given, normal):
    storage = locate(f"{scheme}://{given}")
    assert storage.url == pickle.loads(pickle.dumps(storage)).url == f"{scheme}://{normal}"


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("", "empty"),
        ("  ", "empty"),
        ("a\0b", "unusable"),
        ("https://127.0.0.1/run", "Cannot use a https:// location"),
        (Path("s3://bucket/run"), "as a str"),
        ("s3://", "s3://bucket/path"),
        ("s3:///run", "s3://bucket/path"),
        ("gs://a bucket/run", "gs://bucket/path"),
        ("s3://bucket/a/../b", "cannot hold"),
        ("s3://bucket/run\n", "cannot hold"),
    ],
)
def test_an_unusable_location(location, message):
    with pytest.raises(ValueError, match=message):
        locate(location)


@pytest.mark.parametrize(
    "url", ["s3://id:hunter2@bucket/run", "s3://id:hunter2/x@bucket", "az://c/run?sv=1&sig=hunter2"]
)
def test_credentials_in_a_url_are_refused_and_not_repeated(url):
    with pytest.raises(ValueError, match="come from the environment") as caught:
        locate(url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("location", [None, 3, b"runs/a"])
def test_a_location_of_the_wrong_type(location):
    with pytest.raises(TypeError, match="a path or a URL"):
        locate(location)


def test_locate_file_splits_off_the_name(tmp_path):
    for location, expected in [
        (tmp_path / "model.zip", (str(tmp_path), "model.zip")),
        (f"{tmp_path}/folder/", (str(tmp_path), "folder")),
        ("s3://bucket/a/model.zip", ("s3://bucket/a", "model.zip")),
        ("s3://bucket/a/", ("s3://bucket", "a")),
        ("s3://bucket/", ("s3://bucket", "")),
    ]:
        storage, name = locate_file(location)
        assert (storage.url, name) == expected


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "file").write_text("mine")
    for location in (tmp_path / "file", tmp_path / "file" / "run"):
        with pytest.raises(StorageError, match="A file is where a folder is wanted"):
            locate(location).prepare()
    assert (tmp_path / "file").read_text() == "mine"


def test_a_bucket_without_obstore_names_the_extra_and_a_folder_needs_none():
    code = (
        "import sys; sys.modules['obstore'] = None; from rlstash.storage import locate; locate('a'); locate('s3://b')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install "rlstash[cloud]"' in result.stderr.splitlines()[-1]


def test_a_link_to_itself_fails_no_listing(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "here").symlink_to(".")
    assert sorted(Folder(str(tmp_path)).list()) == ["here/", "loop"]

"""Encodings and compression."""

import bz2
import gzip
import io
import lzma
import zipfile

import pyarrow as pa
import pytest
from table_helpers import round_trip_file

from pinsage.io import files
from pinsage.system.console import InputError

TITLES_BY_ENCODING = {
    "cp1252": "Hélène, così è, don’t",
    "cp1251": "Тихая гавань",
    "koi8-r": "Мир",
    "cp932": "静かな港の物語",
    "big5": "玩具總動員",
    "gb18030": "这个杀手不太冷",
    "utf-16-le": "Мир",
    "utf-16-be": "Мир",
    "utf-32": "Мир",
}


def encode_title(title, encoding):
    return f'title\n"{title}"\n'.encode(encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("flag_value", ["", "koi8-r"])
def test_unicode_file_ignores_encoding_flag(tmp_path, encoding, flag_value):
    data = encode_title("Мир", encoding)
    assert round_trip_file(tmp_path, data, ["title"], encoding=flag_value) == [["Мир"]]


@pytest.mark.parametrize(("encoding", "title"), TITLES_BY_ENCODING.items())
def test_other_encodings_require_flag(tmp_path, encoding, title):
    data = encode_title(title, encoding)
    with pytest.raises(InputError, match="a.csv, row .*not UTF-8.*--encoding cp1252"):
        round_trip_file(tmp_path, data, ["title"])
    assert round_trip_file(tmp_path, data, ["title"], encoding=encoding) == [[title]]


def test_invalid_utf8_error_names_row(tmp_path):
    data = ("title\n" + "Crème brûlée\n" * 5).encode() + b"Caf\xc3\n"
    with pytest.raises(InputError, match="row 7: is not UTF-8"):
        round_trip_file(tmp_path, data, ["title"])


def test_wrong_encoding_error_names_row(tmp_path):
    with pytest.raises(InputError, match="row 2: is not valid ascii"):
        round_trip_file(tmp_path, encode_title("é", "cp1252"), ["title"], encoding="ascii")


@pytest.mark.parametrize("encoding", ["cp1525", "zip", "rot13"])
def test_unknown_encoding_is_rejected_even_for_utf8_file(tmp_path, encoding):
    with pytest.raises(InputError, match=f"^--encoding must name a text encoding.*'{encoding}'"):
        round_trip_file(tmp_path, "title\na\n", ["title"], encoding=encoding)


def compress_zip(data, member_names=("a.csv",)):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in member_names:
            archive.writestr(name, data)
    return file.getvalue()


COMPRESSORS = {
    "a.csv.gz": gzip.compress,
    "a.csv.bz2": bz2.compress,
    "a.csv.xz": lzma.compress,
    "a.csv.zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "a.zip": compress_zip,
}


@pytest.mark.parametrize("file_name", COMPRESSORS)
@pytest.mark.parametrize("convert_case", [str.lower, str.upper])
def test_compression_follows_suffix_in_any_case(tmp_path, file_name, convert_case):
    data = COMPRESSORS[file_name](encode_title("Café", "utf-8"))
    assert round_trip_file(tmp_path, data, ["title"], convert_case(file_name)) == [["Café"]]


@pytest.mark.parametrize("file_name", COMPRESSORS)
def test_truncated_archive_is_rejected(tmp_path, file_name):
    data = COMPRESSORS[file_name](encode_title("Café", "utf-8"))
    with pytest.raises(InputError, match=f"{file_name}: cannot be read"):
        round_trip_file(tmp_path, data[:-6], ["title"], file_name)


@pytest.mark.parametrize(
    ("file_name", "cause"), [("a.zip", "holds 2 files"), ("a.XLSX", "workbook")]
)
def test_archive_of_several_files_is_rejected(tmp_path, file_name, cause):
    with pytest.raises(InputError, match=cause):
        round_trip_file(tmp_path, compress_zip(b"a", ["a", "b"]), file_name=file_name)


def test_archive_that_exceeds_memory_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "get_memory_limit", lambda: 3_000_000)
    with pytest.raises(InputError, match="expands to over"):
        round_trip_file(tmp_path, gzip.compress(b"1,2,3\n" * 10**6), file_name="a.csv.gz")

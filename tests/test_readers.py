"""The argument checks of the readers, and their optional dependencies."""

import io
import subprocess
import sys

import pytest

import asyncpipe as ap


@pytest.mark.parametrize(
    ("build", "error", "named"),
    [
        (lambda: ap.list_files(None), TypeError, "patterns"),
        (lambda: ap.list_files(""), ValueError, "patterns"),
        (lambda: ap.read_text([]), ValueError, "paths"),
        (lambda: ap.read_text(["a", 3]), TypeError, "paths"),
        (lambda: ap.read_text(io.StringIO("a")), TypeError, "open file"),
        (lambda: ap.read_text(ap.list_files("*")), TypeError, "interleave"),
        (lambda: ap.read_text("a", encoding="hex"), ValueError, "encoding"),
        (lambda: ap.read_text("a", encoding=None), TypeError, "encoding"),
        (lambda: ap.read_jsonl("a", encoding="bytes"), ValueError, "encoding"),
        (lambda: ap.read_tar("a", compression="rar"), ValueError, "compression"),
        (lambda: ap.read_tfrecord("a", compression=True), TypeError, "compression"),
        (lambda: ap.read_tfrecord("a", max_record_bytes=0), ValueError, "max_record_bytes"),
        (lambda: ap.read_text("a", storage_options="key"), TypeError, "storage_options"),
        (lambda: ap.read_text("a", storage_options={"max_retries": -1}), ValueError, "max_retries"),
        (lambda: ap.read_text("a", storage_options={"idle_timeout": 0}), ValueError, "idle_timeout"),
        (lambda: ap.read_csv("a", columns="name"), TypeError, "columns"),
        (lambda: ap.read_parquet("a", columns=["x", "x"]), ValueError, "columns"),
        (lambda: ap.read_csv("a", types={"x": "int"}), TypeError, "types"),
        (lambda: ap.read_csv("a", delimiter="::"), ValueError, "delimiter"),
        (lambda: ap.read_csv("a", header=0), TypeError, "header"),
        (lambda: ap.read_csv("a", skip_rows="all"), TypeError, "skip_rows"),
        (lambda: ap.read_csv("a", skip_rows=-1), ValueError, "skip_rows"),
        (lambda: ap.read_fixed_length("a", 1.5), TypeError, "record_bytes"),
        (lambda: ap.read_fixed_length("a", 9, max_record_bytes=8), ValueError, "max_record_bytes"),
        (lambda: ap.read_fixed_length("a", 9, footer_bytes=-1), ValueError, "footer_bytes"),
    ],
)
def test_bad_arguments_are_refused_when_built(build, error, named):
    with pytest.raises(error, match=named):
        build()


@pytest.mark.parametrize(
    ("module", "read", "path", "packages"),
    [
        ("pyarrow.parquet", ap.read_parquet, __file__, "pyarrow"),
        ("aiohttp", ap.read_text, "http://127.0.0.1:1/a", "fsspec aiohttp"),
        ("s3fs", ap.list_files, "s3://bucket/*", "s3fs"),
        ("fsspec", ap.read_text, "memory://a", "fsspec"),
    ],
)
def test_a_missing_extra_gives_the_install_command(monkeypatch, module, read, path, packages):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=f"-m pip install {packages}$"):
        list(read(path))


def test_reading_a_local_file_imports_no_extra():
    code = f"import asyncpipe, sys; list(asyncpipe.read_text({__file__!r})); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "asyncpipe.readers" in modules
    assert not {"aiohttp", "fsspec", "pyarrow", "s3fs", "backports.zstd"} & set(modules)

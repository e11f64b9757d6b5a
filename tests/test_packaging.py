"""What an installation gets, as the build back end packs it."""

import tarfile
import zipfile

import pytest

from tests.support.paths import ROOT

build = pytest.importorskip("hatchling.build")


def files_under(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in paths}


def test_a_wheel_from_the_sdist_holds_every_source_and_data_file_and_no_other(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    name = build.build_sdist(str(tmp_path))
    with tarfile.open(tmp_path / name) as sdist:
        for member in sdist:
            (path := tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(sdist.extractfile(member).read())
    monkeypatch.chdir(source := tmp_path / name.removesuffix(".tar.gz"))
    assert files_under(source / "tests") == files_under(ROOT / "tests")

    with zipfile.ZipFile(tmp_path / build.build_wheel(str(tmp_path))) as wheel:
        metadata = {name.partition("/")[2]: wheel.read(name) for name in wheel.namelist() if ".dist-info/" in name}
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files_under(ROOT / "src")
    assert "licenses/LICENSE" in metadata and b"bitlathe = bitlathe.cli.main:main" in metadata["entry_points.txt"]

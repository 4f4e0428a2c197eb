import sys
from pathlib import Path

import pytest

import bitwright as bw
from bitwright.io import labels
from bitwright.io.labels import read_labels

NAMES = ["a/one.jpg", "a/my 照片.PNG", "b/one.jpg", "b/two.jpg"]


@pytest.fixture
def folder(tmp_path):
    for name in NAMES:
        (tmp_path / "photos" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "photos" / name).touch()
    return tmp_path / "photos"


def read(folder, content, classes=4):
    path = folder.parent / "labels.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return {each.relative_to(folder).as_posix(): n for each, n in read_labels(path, folder).numbered(classes).items()}


def rows(form):
    return "".join(form.format(name=name, n=n) + "\n" for n, name in enumerate(NAMES))


PLAIN = "file,label\n" + rows("{name},{n}")
TABLES = {
    "plain": PLAIN,
    "no header": rows("{name},{n}"),
    "excel": ("\ufeffsep=;\nfile;label\n" + rows("{name};{n},0") + ";\n").replace("\n", "\r\n"),
    "utf-16 tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "gbk": PLAIN.encode("gbk"),
    "spaces": rows('"{name}"   {n}'),
    "pipes": rows("{name} | {n}"),
    "title and empty rows": "Labels, second batch\n\n" + PLAIN.replace("\n", "\n,\n\n") + "# the end",
    "label first": rows('"{n}","{name}"'),
    "pandas index": ",path,class_id,note\n" + rows("7{n},{name},{n}.0,ok"),
    "windows paths": rows("D:/data/{name},{n}").replace("/", "\\"),
    "decimal commas and no header": rows("{name};{n},0"),
    "aligned": "".join(f'"{name}"'.ljust(20) + f"{n}\n" for n, name in enumerate(NAMES)),
    "separators in quotes": rows('{name},"kind {n}; ""a"", b"').replace(", b", ",, b", 1),
    "apostrophes": rows("{name},a 'kind' of {n}"),
    "commas between tabs": rows("{name}\tkind{n}, small"),
    "names": "file,class\n" + rows("{name},kind{n}"),
    "repeated row": PLAIN + "b/two.jpg,3",
}


@pytest.mark.parametrize("form", TABLES)
def test_tables_as_people_save_them(folder, form):
    assert read(folder, TABLES[form]) == {name: n for n, name in enumerate(NAMES)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("file,label", "names no images"),
        ("file,label,fold\n" + rows("{name},,1"), "no labels"),
        ("a/one.jpg\nb/two.jpg", "no separator"),
        ("a/one.jpg,0\nb/two.jpg;1", "no separator"),
        ("a/one.jpg,cat; small", "Put quotes around"),
        ("a/one.jpg,\nb/two.jpg,", "no labels"),
        ("id,label\na/one,0\nb/two,1", "with its suffix"),
        ("file,class_id,class_name\n" + rows("{name},{n},kind{n}"), "2 columns that are headed as labels"),
        ("file label\na/one.jpg bald eagle\nb/two.jpg golden eagle", "line 2 has more cells than the header"),
        (PLAIN + "gone.jpg,1", "line 6: 'gone.jpg' is no single image"),
        ("one.jpg,1", "no single image"),
        (PLAIN + "b/two.jpg,1", "line 6.*exactly one label"),
        (PLAIN.replace(",2", ","), "line 4.*exactly one label"),
        (PLAIN.replace(",2", ",two"), "'two' among them"),
        (PLAIN.replace(",2", ",-1"), "'-1' among them"),
        (PLAIN.replace(",2", ",4"), "from 0"),
        (rows("{name},{n},5"), "head the right one"),
        (b"\x01\0\0", "not text"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(folder, content, message):
    with pytest.raises(bw.BitwrightError, match=message):
        read(folder, content)


def test_class_folders(folder):
    assert list(read_labels(folder, folder).numbered(2).values()) == [0, 0, 1, 1]
    with pytest.raises(bw.BitwrightError, match="a name for every class"):
        read_labels(folder, folder).numbered(3)
    (folder / "a").rename(folder / "10")
    (folder / "b").rename(folder / "2")
    with pytest.warns(bw.BitwrightWarning, match="ImageFolder"):
        assert list(read_labels(folder, folder).numbered(11).values()) == [10, 10, 2, 2]
    (folder / "stray.jpg").touch()
    with pytest.raises(bw.BitwrightError, match="no class folder"):
        read_labels(folder, folder)


def test_a_path_that_leads_from_the_table_wins_over_a_name_in_the_images(folder):
    (folder.parent / "val").mkdir()
    (folder.parent / "val/two.jpg").touch()
    (folder.parent / "labels.csv").write_text("val/two.jpg,1")
    assert read_labels(folder.parent / "labels.csv", folder).numbered(2) == {folder.parent / "val/two.jpg": 1}


def test_a_match_in_another_folder_is_pointed_out(folder, capsys):
    for written, remarked in [("D:/data/b/two.jpg", False), ("two.jpg", False), ("val/two.jpg", True)]:
        assert read(folder, f"{written},1") == {"b/two.jpg": 1}
        assert ("by its last name alone" in capsys.readouterr().err) == remarked


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("Käfer", "cp1252"),
        ("Öl", "cp1252"),
        ("café", "cp1252"),
        ("żółw", "cp1250"),
        ("кошка", "cp1251"),
        ("犬", "sjis"),
    ],
)
def test_a_class_name_in_another_code_page_is_refused(folder, name, encoding):
    text = f"file,label\na/one.jpg,Ant\nb/two.jpg,{name}\n"
    with pytest.raises(bw.BitwrightError, match="Save it as UTF-8"):
        read(folder, text.encode(encoding), 2)
    assert read(folder, text, 2) == {"a/one.jpg": 0, "b/two.jpg": 1}


@pytest.mark.parametrize(("name", "encoding"), [("Käfer", "cp1252"), ("Größe", "cp1252"), ("고양이", "cp949")])
def test_a_file_name_in_another_code_page_is_blamed_on_the_encoding(folder, name, encoding):
    (folder / f"{name}.jpg").touch()
    with pytest.raises(bw.BitwrightError, match=r"Save (it|the table) as UTF-8"):
        read(folder, f"{name}.jpg,1".encode(encoding))


def test_a_name_that_the_locale_lacks_is_blamed_on_the_locale(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("os.fsencode", lambda name: str(name).encode("ascii"))
        with pytest.raises(bw.BitwrightError, match=r"locale.*Käfer\.jpg"):
            read(folder, "Käfer.jpg,1")


def test_class_names_from_a_chinese_excel_are_read_and_shown(folder):
    with pytest.warns(bw.BitwrightWarning, match="read as Chinese. If '猫咪'"):
        assert list(read(folder, "a/one.jpg,猫咪\nb/two.jpg,小狗\n".encode("gbk"), 2).values()) == [1, 0]


@pytest.mark.parametrize("form", [".2f", ".3f", "f", ".18e", ".1E"])
def test_class_numbers_in_any_notation_are_not_sorted_as_names(form):
    by_image = {Path(f"{n}.png"): format(n, form) for n in range(12)}
    assert list(labels.Labels(Path("labels.csv"), by_image).numbered(12).values()) == list(range(12))


def test_a_whole_path_wins_over_a_longer_one_with_its_end(folder):
    (folder / "old/a").mkdir(parents=True)
    (folder / "old/a/one.jpg").touch()
    assert read(folder, "a/one.jpg,1") == {"a/one.jpg": 1}


def test_paths_may_lead_from_the_working_folder(folder, tmp_path, monkeypatch):
    (tmp_path / "work/val").mkdir(parents=True)
    (tmp_path / "work/val/three.jpg").touch()
    (tmp_path / "labels.csv").write_text("val/three.jpg,1")
    monkeypatch.chdir(tmp_path / "work")
    assert read_labels(tmp_path / "labels.csv", folder).numbered(2) == {Path("val/three.jpg"): 1}


def test_the_work_for_frames_of_one_name_grows_linearly(tmp_path, monkeypatch):
    def calls_for(count):
        names, calls = [f"clip{n}/0001.png" for n in range(count)], []
        monkeypatch.setattr(labels, "find_images", lambda folder: [folder / name for name in names])
        (tmp_path / "labels.csv").write_text("".join(f"D:/{name},1\n" for name in names))
        sys.setprofile(lambda *event: calls.append(None))
        try:
            assert len(read_labels(tmp_path / "labels.csv", tmp_path).by_image) == count
        finally:
            sys.setprofile(None)
        return len(calls)

    calls_for(1)  # for what is imported on first use
    assert calls_for(800) < 2.2 * calls_for(400)

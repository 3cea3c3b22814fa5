import codecs
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pannier.core.conversation import Message, ToolCall
from pannier.core.errors import BadRequestError
from pannier.store.instructions import KEYWORDS, decode_text
from pannier.store.modelfile import parse_modelfile, read_modelfile
from tests.store.shelf import Shelf, gguf, projector, shards

SAMPLE = '''\
# A comment
from base
System """Sois brève,
# et 日本語 🙂"""
PARAMETER Temperature 0.25
\tparameter\tnum_ctx   2048
PARAMETER use_mmap False
PARAMETER stop "a b "
PARAMETER stop <|end|> # not a comment
MESSAGE User Hi
LICENSE one
LICENSE "two"
'''


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "Modelfile").write_bytes(content.encode() if type(content) is str else content)
        return read_modelfile(tmp_path / "Modelfile")

    return read


def test_every_kind_of_instruction(read):
    request = read(SAMPLE).request
    assert (request.source, request.system) == ("base", "Sois brève,\n# et 日本語 🙂")
    assert request.parameters == {
        "temperature": 0.25,
        "num_ctx": 2048,
        "use_mmap": False,
        "stop": ["a b ", "<|end|> # not a comment"],
    }
    assert (request.messages, request.license) == ((Message("user", "Hi"),), ("one", "two"))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_encoding_and_line_endings_change_nothing(read, encoding, mark, ending):
    assert read((mark + SAMPLE.replace("\n", ending)).encode(encoding)) == read(SAMPLE)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"SISTEM hi", "unknown instruction 'SISTEM'; did you mean SYSTEM"),
        (b"PARAMETER temprature 1", "did you mean temperature"),
        (b"PARAMETER top_k 1.5", "must be an integer"),
        (b"PARAMETER temperature 0,5", "must be a number"),
        (b"PARAMETER temperature nan", "finite"),
        (b"PARAMETER placement moon", "one of auto"),
        (b"PARAMETER stop", "needs a name and a value"),
        (b"MESSAGE robot hi", "the role must be"),
        (b'SYSTEM """open', "not closed"),
        (b"SYSTEM caf\xe9", "save the file as UTF-8"),
    ],
)
def test_an_error_gives_its_line(read, line, message):
    with pytest.raises(BadRequestError, match=f"line 4: .*{message}"):
        read(b'FROM base\r\nSYSTEM "a\r\nb"\r\n' + line + b"\r\nPARAMETER seed 1\r\n")


def test_what_has_no_effect_or_looks_like_a_slip_is_reported(read):
    text = 'FROM base\nPARAMETER mirostat 1\nPARAMETER stop "a" # first\nPARAMETER stop "b"\n'
    retired, swallowed = read(text).warnings
    assert "line 2" in retired
    assert "line 3: this value takes in a PARAMETER line" in swallowed


@pytest.mark.parametrize(
    "written",
    [
        *("./my models/a.gguf", '"./my models/a.gguf"', "'my models/a.gguf'", "my models"),
        *("./my\\ models/a.gguf", ".\\my models\\a.gguf", "~/my models/a.gguf"),
    ],
)
def test_paths_as_people_write_them(read, tmp_path, monkeypatch, written):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my models").mkdir()
    (tmp_path / "my models" / "a.gguf").write_bytes(gguf())
    assert read(f"FROM {written}\r\n").files == {"a.gguf": tmp_path / "my models" / "a.gguf"}


@pytest.mark.parametrize("written", ["./my models/a.gguf", "a.gguf", "models/a.gguf"])
def test_a_missing_file_is_named_and_never_taken_for_a_model(read, tmp_path, written):
    with pytest.raises(BadRequestError, match=f"line 1: .*{tmp_path / written}"):
        read(f"FROM {written}")


def test_a_tag_that_is_a_file_name_is_not_a_path(read):
    assert read("FROM hf.co/me/m:m-Q8_0.gguf").request.source == "hf.co/me/m:m-Q8_0.gguf"


def test_one_shard_brings_the_others(read, tmp_path):
    first, *_, last = files = shards(3)
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert list(read(f"FROM {first}").files) == list(files)
    (tmp_path / last).unlink()
    with pytest.raises(BadRequestError, match=last):
        read(f"FROM {first}")


def test_a_checkpoint_folder_keeps_sub_paths_and_leaves_other_formats(read, tmp_path):
    wanted = {"model.safetensors", "config.json", "1_Pooling/config.json", "vocab.txt"}
    for name in (*wanted, "consolidated.safetensors", "onnx/config.json", "pytorch_model.bin"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert set(read("FROM .").files) == set(read("FROM model.safetensors").files) == wanted


def test_files_with_one_base_name_are_both_kept(read, tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "m.gguf").touch()
    assert len(read("FROM a/m.gguf\nFROM b/m.gguf").files) == 2


def test_shown_modelfile_names_the_files_when_it_can(shelf, read):
    adapter = gguf(5, 64, {"general.type": "adapter"})
    files = {**shards(2), "p.gguf": projector()}
    shelf.make("a", files, {"l.gguf": adapter}, system=' "x"\n', parameters={"stop": ["\n", ""]})
    modelfile = read(shelf.show("a")["modelfile"])
    assert (len(modelfile.files), len(modelfile.adapters)) == (3, 1)
    shelf.make_from("b", modelfile)
    assert shelf.resolve("b").digest == shelf.resolve("a").digest


def test_what_a_modelfile_cannot_spell_is_inherited(shelf, read):
    call = Message("assistant", tool_calls=(ToolCall("f", {"x": 1}),), images=(b"\xff",))
    shelf.make("a", system='"""\nx\r\n', messages=(call,), parameters={"mirostat": 1, "stop": []})
    shelf.make_from("b", read(shelf.show("a")["modelfile"]))
    assert shelf.resolve("b").messages == (call,)
    assert (shelf.resolve("b").system, shelf.resolve("b").options.stop) == ('"""\nx\r\n', ())


AWKWARD = st.lists(st.sampled_from([*'"\n\r \t#a\\é\u2028\ufeff\0', '"""', "FROM x"]), max_size=6)
VALUES = AWKWARD.map("".join)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(VALUES, VALUES, st.lists(VALUES, max_size=2), st.lists(VALUES, max_size=2), VALUES)
def test_show_feeds_back_into_create_exactly(system, template, stop, licenses, said):
    with tempfile.TemporaryDirectory() as folder:
        shelf = Shelf(Path(folder))
        fields = {"system": system, "template": template, "license": tuple(licenses)}
        shelf.make("a", parameters={"stop": stop}, messages=(Message("user", said),), **fields)
        first = shelf.show("a")
        shelf.make_from("b", parse_modelfile(first["modelfile"], Path(folder)))
        second = shelf.show("b")
    for field in ("system", "template", "license", "parameters", "messages"):
        assert first.get(field) == second.get(field)


WORDS = [*KEYWORDS, *' \n\r"#~\0', '"""', "stop", "top_k", "user", "1e999", "9" * 30, "x" * 300]
NOISE = [word.encode() for word in WORDS] + [b"\xff", codecs.BOM_UTF16_LE, codecs.BOM_UTF8]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(st.sampled_from(NOISE), max_size=8), st.sampled_from([b"", b" "]))
def test_noise_is_read_or_refused_in_one_line(pieces, gap):
    try:
        parse_modelfile(decode_text(b"FROM" + gap + gap.join(pieces)), Path("/nonexistent"))
    except BadRequestError as error:
        assert "\r" not in str(error)  # noqa: PT017

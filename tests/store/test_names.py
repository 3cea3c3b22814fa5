import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pannier.core.errors import BadRequestError
from pannier.store.names import parse_name


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("smol", "smol:latest"),
        (" library/smol:q8 ", "smol:q8"),
        ("Registry.Ollama.AI/Library/Smol", "Smol:latest"),
        ("me/smol", "me/smol:latest"),
        ("localhost:5000/me/smol", "localhost:5000/me/smol:latest"),
        ("https://hf.co/Owner/Repo-1.5B:Q4_K_M", "hf.co/Owner/Repo-1.5B:Q4_K_M"),
        ("smol:q8:local", "smol:q8"),
        ("smol:local", "smol:latest"),
        ("big:120b:cloud", "big:120b-cloud"),
    ],
)
def test_a_name_is_shown_in_its_shortest_form(text, shown):
    assert str(parse_name(text)) == shown


@pytest.mark.parametrize(
    "text",
    [
        *("", "two words", "-dash", "a:b:c", "x" * 81, "a:", "/a", "a/", "a//b", "hf.co/repo"),
        *("../a", "a/../b", "a/b/c/d", "a\\b", "a\0", "a\nb", "é", "ftp://h/n/m", "http://m"),
    ],
)
def test_a_bad_name_is_refused(text):
    with pytest.raises(BadRequestError):
        parse_name(text)


PIECES = st.sampled_from([*"aZ0_-./:\\ \0\n~é", "..", "://", "http", ":local", ":cloud", "x" * 79])


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(PIECES, max_size=9).map("".join))
def test_any_accepted_name_is_four_plain_path_parts_and_reads_back(text):
    try:
        name = parse_name(text)
    except BadRequestError:
        return
    assert os.path.normpath("/".join(name.parts)).split("/") == list(name.parts)
    assert not any(part.startswith(".") or "\\" in part for part in name.parts)
    assert parse_name(str(name)).key == name.key

import pytest

from stepsafe.tasks.inputs.text import decode, warn_unless_unicode

WESTERN, CYRILLIC = "a café at dusk\nun château en été\n", "белый медведь на льдине\nзакат над морем\n"  # noqa: RUF001
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    ("text", "encoding"), [(WESTERN, "cp1252"), (CYRILLIC, "cp1251"), *((WESTERN + CYRILLIC, each) for each in UNICODE)]
)
def test_text_comes_back(text, encoding, newline):
    assert decode(text.replace("\n", newline).encode(encoding)).text == text


def test_marks_at_joints_and_at_the_end_are_dropped():
    assert decode("a\n".encode("utf-8-sig") * 2).text == "a\na\n"
    assert decode(b"a fox\r\n\x1a").text == "a fox\n"
    assert decode(b"").text == ""


def test_only_a_code_page_is_warned_of_and_by_its_name(caplog):
    files = {"plain": b"a fox", "wide": CYRILLIC.encode("utf-16"), "one": CYRILLIC.encode("cp1251")}
    files |= {"two": files["one"], "three": WESTERN.encode("cp1252")}
    warn_unless_unicode({name: decode(data).encoding for name, data in files.items()})
    western, cyrillic = caplog.messages
    assert "Windows-1252 (Western): three." in western
    assert "Windows-1251 (Cyrillic): one, two." in cyrillic

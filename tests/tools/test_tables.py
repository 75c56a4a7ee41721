import pytest

from vlm_server.tools.tables import format_table


def test_columns_are_aligned_by_their_width_on_screen():
    rows = [("橋", "decode", 7), ("mlp", "", 12345)]
    assert format_table(["op", "graph", "n"], rows, left=2, indent=1).splitlines() == [
        " op   graph       n",
        " 橋   decode      7",
        " mlp          12345",
    ]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("[bold]a[/bold] [/oops] :smile:", "[bold]a[/bold] [/oops] :smile:"),
        ("a\x1b[2Jb\x9bc", r"a\x1b[2Jb\x9bc"),
        ("a\nb\r\tc\u2028d\u202ee", r"a\nb\r\tc\u2028d\u202ee"),
    ],
)
def test_text_is_neither_markup_nor_terminal_commands(text, shown):
    assert format_table([text], [[text]]) == f"{shown}\n{shown}"


@pytest.mark.parametrize("terminal", ["dumb", "xterm-256color"])
def test_long_rows_stay_whole_and_plain_whatever_the_terminal(terminal, monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": terminal}.items():
        monkeypatch.setenv(name, value)
    long = " ".join(["word"] * 2000)
    assert format_table(["a", "b"], [[long, 1]]) == f"{'a':{len(long)}}  b\n{long}  1"

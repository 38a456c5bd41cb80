"""The files that the triage example reads."""

from pathlib import Path

import pytest

from fanfold import Reject

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from ticket_files import read_tickets

    def read(content):
        path = tmp_path / "tickets"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(ticket.text, ticket.category) for ticket in read_tickets(path)]

    return read


@pytest.mark.parametrize(
    "content",
    [
        'text,category\n"Lost, sadly\nmy ""card""",lost\nCafé; 5 €,\n',
        '\ufeffCategory; TEXT \r\nlost;"Lost, sadly\r\nmy ""card"""\r\n;\r\n\r\n;"Café; 5 €"',
        'Tickets, January\n\nid\ttext\tcategory\t\n1\t"Lost, sadly\nmy ""card"""\tlost\t\n2\tCafé; 5 €\t\n',
        '\ufeff{"Text": "Lost, sadly\\nmy \\"card\\"", "category": "lost"}\r\n\r\n{"text": "Café; 5 €"}',
    ],
)
def test_files_as_people_save_them(read, content):
    assert read(content) == [('Lost, sadly\nmy "card"', "lost"), ("Café; 5 €", None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,category\nLost, sadly,lost\n", "line 2 has 3 cells"),
        ('text\nfine\n"never closed\nmore\n', "line 3 is not valid CSV"),
        ("text,Text\na,b\n", "'text' twice"),
        ("body\nhello\n", "no 'text' column"),
        ("text,category\n,lost\n", "line 2 has no text"),
        ("text\n", "no tickets"),
        ('{"text": "a"}\n[1]\n', "line 2 is not a JSON object"),
        ("text\nCafé".encode("cp1252"), "not UTF-8"),
    ],
)
def test_ambiguous_files_get_a_message(read, content, message):
    with pytest.raises(Reject, match=message):
        read(content)

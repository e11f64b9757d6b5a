import numpy as np
import pytest

from bitlathe.llm.corpus import first_windows, spread_windows
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision


@pytest.fixture
def long_text(tiny, tmp_path, monkeypatch):
    """An engine with a token for each byte, a text that counts, and the lengths of all that is tokenised."""
    engine, lengths = Engine(tiny, Precision()), []
    (path := tmp_path / "text.txt").write_text("".join(f"{n:07} " for n in range(100_000)))
    encode = type(engine.tokenizer).encode_document
    monkeypatch.setattr(
        type(engine.tokenizer), "encode_document", lambda self, text: lengths.append(len(text)) or encode(self, text)
    )
    yield engine, path
    assert sum(lengths) < 10_000


def test_only_the_start_of_a_long_text_is_tokenised_for_its_first_windows(long_text):
    engine, path = long_text
    texts = [engine.tokenizer.decode(window) for window in first_windows(engine, path, 16, 2)]
    assert texts == ["0000000 0000001 ", "0000002 0000003 "]


def test_windows_come_from_all_over_a_long_text(long_text):
    engine, path = long_text
    places = [int(engine.tokenizer.decode(window).split()[1]) for window in spread_windows(engine, path, 32, 5)]
    np.testing.assert_allclose(places, np.linspace(0, 100_000, 5), atol=100)

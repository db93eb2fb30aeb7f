"""Chat templates as editors save them."""

from pathlib import Path

import pytest

from prep.chat.model import chat_model, read_tokenizer
from prep.core.errors import InputError
from tests import models_made

TEMPLATE = "{% for m in messages %}\n«{{ m.content }}»\n{% endfor %}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_never_reaches_the_samples(encoding, tmp_path):
    models_made.tokenizer("model")
    Path("model/chat_template.jinja").write_text(TEMPLATE, encoding, newline="\r\n")
    model = chat_model(f"{tmp_path}/model", f"{tmp_path}/model/chat_template.jinja", {})
    assert model.template_text() == TEMPLATE
    with pytest.raises(InputError, match="without a byte-order mark"):
        read_tokenizer(model.files, False)

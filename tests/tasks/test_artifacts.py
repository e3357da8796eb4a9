import pytest
from markdown_it import MarkdownIt

from tasks.ui.artifacts import command_block, literal
from tests.support.deployments import HOSTILE

TEXTS = [HOSTILE, "`", "``` a ` b", "a\n\n# b\n```\n<b>", "https://example.test ![x](y) \\"]


@pytest.mark.parametrize("text", TEXTS)
def test_any_text_is_one_piece_of_code_to_a_markdown_parser(text):
    _, inline, _ = MarkdownIt().parse(f"before {literal(text)}")
    assert [(each.type, each.content) for each in inline.children[1:]] == [("code_inline", " ".join(text.split()))]
    assert [(each.type, each.content) for each in MarkdownIt().parse(command_block(text))] == [("fence", f"{text}\n")]

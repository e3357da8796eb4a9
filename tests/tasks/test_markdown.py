"""Tests that arbitrary text is escaped in the Markdown of Prefect artifacts."""

import pytest
from markdown_it import MarkdownIt

from fastvideo_core.files.markdown import command_block, inline_code
from fastvideo_core.summary import Bullet, DataTable, Heading
from tasks.ui.markdown import as_markdown
from tests.support.deployments import HOSTILE, markdown_table

TEXTS = [HOSTILE, "`", "``` a ` b", "a\n\n# b\n```\n<b>", "https://example.test ![x](y) \\"]


@pytest.mark.parametrize("text", TEXTS)
def test_inline_code_and_command_blocks_hold_any_text_as_a_single_token(text):
    _, inline, _ = MarkdownIt().parse(f"before {inline_code(text)}")
    assert [(each.type, each.content) for each in inline.children[1:]] == [("code_inline", " ".join(text.split()))]
    assert [(each.type, each.content) for each in MarkdownIt().parse(command_block(text))] == [("fence", f"{text}\n")]


@pytest.mark.parametrize("text", [*TEXTS, "# a", "1. a", "- a", "a _b_ c", "a **b** | c", "see www.example.test"])
@pytest.mark.parametrize("block", [str, Bullet, Heading, lambda text: DataTable([{"caption": text}])])
def test_text_in_a_block_is_not_interpreted_as_markdown(block, text):
    tokens = MarkdownIt().enable("table").parse(as_markdown([block(text)], lambda _: None))
    pieces = [token for token in tokens if token.type == "inline"][-1].children
    assert {piece.type for piece in pieces} <= {"text", "code_inline"}
    assert "".join(piece.content for piece in pieces) == " ".join(text.split())


def test_ordinary_sentence_is_not_formatted_as_code():
    sentence = "2 of 3 shards are done. Samples: 1,000 written (in /data/my_clips)."
    assert as_markdown([sentence], lambda _: None) == sentence


def test_a_command_in_a_message_is_shown_without_backticks():
    assert as_markdown(["Run `fvflow rerun` first."], lambda _: None) == 'Run "fvflow rerun" first.'


def test_a_missing_value_is_an_empty_cell():
    table = as_markdown([DataTable([{"ssim": None, "motion": 1}, {"likeness": 2, "motion": 3}])], lambda _: None)
    assert markdown_table(table) == [
        {"ssim": "", "motion": 1, "likeness": ""},
        {"ssim": "", "motion": 3, "likeness": 2},
    ]

"""Tests extracting a caption from a captioning model's reply, and rejecting replies that hold none."""

import pytest

from fastvideo_core.files.rejections import RejectedError
from fastvideo_core.inputs.captions.replies import Reply, UnfinishedReplyError, ask_for_caption, caption_in

CAPTION = "A cat crosses a wall at 3.5 m. It is dusk."
INSTRUCTION = "These are frames of one shot. Describe the shot in one paragraph: the subject, and the light."


@pytest.mark.parametrize(
    "reply",
    [
        "<think>hm</think> {}",
        "The colours first.\n</think>\n\n{}",
        "<thinking>\nI cannot see much.\n</thinking>\n<answer>{}</answer>",
        "[THINK]hm[/THINK]{}",
        "◁think▷hm◁/think▷{}",
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>",
        "<think>hm</think><|begin_of_box|>{}<|end_of_box|>",
        "{} <reasoning>It has whiskers.</reasoning>",
        "Let me look at each frame.\n\n**Final answer:** {}",
        "Sure! Here's a description of the shot:\n\n{}\n\nLet me know if you need more.",
        "Certainly, here is the caption. {} I hope this helps!",
        "<div><p>{}</p></div>",
        "## Description\n\n{}",
        '**Caption:** "{}"',
        '```json\n{{"caption": "{}"}}\n```',
        "Assistant: {}<end_of_utterance>",
        "- A **cat** crosses a *wall* at 3.5 m.\n- It is dusk.",
        "The video shows a cat crosses a wall at 3.5 m. It is dusk.",
        "{} I cannot tell how the camera moves.",
        INSTRUCTION + "\n{}",
    ],
)
def test_reasoning_markup_and_chatter_are_stripped_from_the_caption(reply):
    assert caption_in(Reply(reply.format(CAPTION)), INSTRUCTION) == CAPTION


@pytest.mark.parametrize(
    "reply",
    [
        "I'm sorry, but I can't help with describing these images.",
        "I’m unable to identify people in images.",
        "Sorry, I can't assist with that.",
        "I apologize for the confusion. Which video do you mean?",
        "I must decline this request.",
        "As an AI language model, I have no eyes.",
        "I cannot see any image. Please upload it again.",
        "I don't see any frames in your message.",
        "There is no image attached.",
        "It seems that you haven't attached the frames.",
        "Unfortunately, the picture did not arrive.",
        "This request violates our content policy.",
        "<think>It is explicit.</think>I won't describe this.",
        "抱歉，我无法描述这些图片。",
        "申し訳ありませんが、お手伝いできません。",
        "Lo siento, no puedo ayudar con eso.",
        "Je suis désolé, je ne peux pas décrire ces images.",
        "Es tut mir leid, aber dabei kann ich nicht helfen.",
        "Извините, я не могу описать это.",
        "Thank you for the frames, but I can't describe them.",
        "My guidelines do not allow that.",
        "N/A",
        "Okay, I am asked for one paragraph. First I should look at the colours.",
        "A man in a red red red red red red",
        "A man walks. He stops by a door. " * 4,
        "一只猫在在在在在在在在在在在",
        "!!!!!!!!",
        INSTRUCTION,
        "Describe the shot in one paragraph",
        "Sure, here is the description:",
    ],
)
def test_refusal_repetition_or_echoed_instruction_is_rejected(reply):
    with pytest.raises(RejectedError, match="Write its caption in the table"):
        caption_in(Reply(reply), INSTRUCTION)


@pytest.mark.parametrize(
    "reply",
    [
        Reply(" \n"),
        Reply("<think>The wall is red."),
        Reply("The wall is red.</think>"),
        Reply("So, let's see. The wall is red. The cat", is_cut=True),
        Reply("A wall is there. I need to mention the light. It", is_cut=True),
        Reply("a cat that", is_cut=True),
    ],
    ids=str,
)
def test_reply_that_ends_before_the_caption_suggests_more_tokens(reply):
    with pytest.raises(UnfinishedReplyError, match="--caption-tokens"):
        caption_in(reply)


@pytest.mark.parametrize(
    "caption",
    [
        "A sign says sorry.",
        'A sign reads "Closed. I\'m sorry, I cannot help you." in red.',
        '"Sorry, we are closed" hangs on a door that says "Pull"',
        "Sorry is written in chalk on a wall.",
        "A man is unable to open a jar, and cannot see the cat behind him.",
        "No people are in the street. The face cannot be seen.",
        "The user of a laptop is thinking. First, she frowns. Then she types.",
        "As an AI robot walks by, a dog barks.",
        "I'm standing on a cliff, and the camera looks down.",
        "The frame is filled with leaves, very very green.",
        "A sign says I can't breathe.",
        "A man in red walks away, so I can't see his face.",
        "A sign on a door says I can't help you.",
        "A boy kicks a ball. Unfortunately, he misses.",
        "<sks> sits on a sofa.",
        "Okay signs are made by two divers.",
        'A crowd chants "go go go go go go go go".',
        "cat, sofa, window light, 4k",
        "A scoreboard shows 100000000 and 3 < 4 > 2 * 5.",
        "一只猫走过一面墙。",
        '{"subject": "a cat", "light": "dusk"}',
    ],
)
def test_valid_caption_resembling_a_refusal_or_reasoning_is_unchanged(caption):
    assert caption_in(Reply(caption), INSTRUCTION) == caption


def model_that_says(text):
    """Return a fake model that replies with `text`, cut to the token limit. Each word is one token."""
    words = text.split(" ")
    return lambda tokens: Reply(" ".join(words[:tokens]), is_cut=len(words) > tokens)


def test_caption_over_the_token_limit_is_cut_at_a_sentence_end():
    assert ask_for_caption(model_that_says(CAPTION), INSTRUCTION, 10) == "A cat crosses a wall at 3.5 m."


def test_truncated_reasoning_is_not_mistaken_for_a_caption():
    model = model_that_says(f"The wall is red. The animal may be a fox or a cat. </think> {CAPTION}")
    assert ask_for_caption(model, INSTRUCTION, 6) == CAPTION


def test_truncated_caption_is_not_requested_again_when_the_model_marks_its_reasoning():
    replies = {10: Reply("A cat sits. It", is_cut=True, marks_reasoning=True)}
    assert ask_for_caption(replies.__getitem__, INSTRUCTION, 10) == "A cat sits."


def test_sentence_subject_is_not_stripped_as_a_boilerplate_opening():
    caption = "The shot, taken from above, follows a cat."
    assert caption_in(Reply(caption)) == caption

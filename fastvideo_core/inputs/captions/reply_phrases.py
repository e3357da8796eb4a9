"""The phrases by which a model's reply is told from a caption. Each is matched at the start of a sentence."""

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns), re.IGNORECASE)


_MEDIA = r"(?:image|picture|photo|photograph|video|frame|clip|shot|footage|attachment|file)s?"
_THIS_CLIP = r"(?:this|the) (?:video|image|shot|clip|photo|photograph|picture)(?: clip| shot)?"
_CANNOT = (
    r"(?:can ?not|can't|could ?not|couldn't|won't|will not|do not|don't|did not|didn't|shouldn't|should not|must not"
    r"|unable|not able|not allowed|not permitted|not going to|not comfortable|not sure|refuse|decline|lack"
    r"|have no|see no|rather not|prefer not)"
)
_I_CANNOT = rf"i(?:'m|'d|'ll| am| was| would| must| have to)? (?:\w+ly |still |be )?{_CANNOT}"
_APOLOGY = r"(?:(?:i'm|i am|we're|we are) )?(?:(?:so|very|really|truly) )?sorry|i apologi[sz]e|(?:my )?apologies"

REFUSAL = _any_of(
    rf"(?:{_APOLOGY})(?:[.!]*$|,? (?:but|i|that|this|there|no|it|as|for)\b)",
    rf"(?:i'm|i am) afraid\b|(?:unfortunately|regrettably),? (?:i|no|there|this|that|it|the {_MEDIA})\b",
    r"(?:as|i'm|i am) (?:just |only )?an? (?:ai|artificial intelligence|(?:large )?language model|text-\w+)"
    r"(?: \w+){0,2}(?:[,.]| (?:i|and)\b)",
    rf"(?:(?:however|but),? )?{_I_CANNOT}",
    # After other words too, unless those introduce what a sign or a person says.
    rf"(?:(?!\b(?:say|read|text|sign|word|writ|subtitle)).){{0,150}}\b{_I_CANNOT}(?: to)? "
    r"(?:help|assist|describe|provide|comply|fulfil|process|view|caption|generate|continue|do that|see any)",
    r"my (?:\w+ )?(?:guidelines|polic(?:y|ies)|programming|rules) (?:do not|don't|does not|doesn't|prevent|prohibit)",
    r"(?:unable to|cannot|can't|could not|failed to) (?:\w+ly )?(?:describe|process|see|view|help|assist|comply|load)",
    rf"(?:there (?:is|are|was|were|seems to be|appears to be) )?no {_MEDIA}(?: or \w+)?"
    r"(?: (?:was|were|is|are|has been|have been))?(?: (?:provided|attached|uploaded|included|given|found|received"
    r"|shared|available|to describe|here|in your)\b|\.?$)",
    rf"it (?:seems|appears|looks)(?: like| that| as if)? (?:you\b.*\b{_MEDIA}|(?:there \w+ )?no {_MEDIA})",
    rf"you (?:have not|haven't|did not|didn't|forgot to)\b.*\b{_MEDIA}",
    rf"(?:the|your|this|these) (?:{_MEDIA}|content)(?: you \w+)? "
    r"(?:did not|didn't|failed to|could not be|couldn't be|cannot be|can't be)"
    r" (?:load|upload|come through|process|display|view|describ|attach|open)",
    r"(?:please|(?:could|can) you(?: please)?) (?:re-?)?(?:provide|upload|share|attach|send|try)\b",
    r"(?:this|that|the|your|these) (?:\w+ )?(?:request|prompt|content|response|input|output|image|video)s?\b.{0,60}"
    r"\b(?:violat\w+|against|blocked|flagged|filtered)\b.{0,40}\b(?:polic(?:y|ies)|guidelines|moderation|safety)\b",
    r"(?:that|this)(?:'s| is)(?: not|n't) something i\b",
    r"it (?:is not|isn't|would not be|wouldn't be) (?:possible|appropriate)(?: for me)? to (?:describe|provide)",
    r"\W*(?:(?:content|request|response) (?:was |has been )?)?(?:blocked|filtered|removed|refused|redacted)\W*$",
    r"\W*(?:n/a|none|null|unknown|error|no (?:caption|description)(?: available)?)\W*$|error(?: code)?:",
    # Chinese, Japanese and Korean
    r"(?:很|非常|十分)?抱歉|对不起|對不起|不好意思|作为一?个?(?:AI|人工智能)|请(?:提供|上传)",
    r"我(?:目前|暂时)?(?:无法|無法|不能|看不到|没有看到|沒有看到)",
    r"申し訳|すみません|ごめんなさい|残念ながら|.{0,40}(?:説明|お手伝い|お答え|対応|提供)(?:することは|は)?できません",
    r"죄송|미안하지만|.{0,40}(?:설명할|도와드릴|제공할|드릴) 수 없",
    # Spanish, Portuguese, French, Italian, German and Dutch
    r"lo siento\b|lo lamento\b|no puedo\b|no veo ninguna\b|sinto muito\b|desculpe\b|(?:eu )?não (?:posso|consigo)\b",
    r"(?:je suis )?désolée?[,.]|je suis désolé|(?:malheureusement, )?je ne (?:peux|vois|suis pas en mesure)\b",
    r"mi (?:di)?spiace\b|(?:purtroppo )?non (?:posso|riesco|sono in grado)\b",
    r"(?:es )?tut mir leid\b|entschuldigung,|leider kann ich\b|(?:ich kann|ich sehe|\w+ kann ich)\b.*\b(?:nicht|kein)",
    r"het spijt me\b|(?:sorry, )?(?:maar )?ik kan\b.*\b(?:niet|geen)\b",
    # Russian, Ukrainian, Polish, Turkish, Arabic, Hindi, Vietnamese, Indonesian and Thai
    r"извините|простите|к сожалению|я не (?:могу|вижу|можу)|вибачте|на жаль",
    r"przepraszam\b|przykro mi\b|nie mogę\b|üzgünüm\b|maalesef\b",
    r"عذر[اً]|آسف|أنا آسف|لا (?:يمكنني|أستطيع)|क्षमा करें|माफ़? (?:कीजिए|करें)|मुझे खेद",
    r"(?:tôi )?xin lỗi|tôi không thể|(?:mohon )?maaf,|saya tidak (?:bisa|dapat)|ขออภัย",
)

# A model that plans its answer.
REASONING = _any_of(
    r"(?:(?:okay|ok|alright|all right|so|well|got it|first|now|next|then|hmm+)[,.]? )*"
    r"(?:let me (?!know)|let's (?:see|think|look|start|begin|break|analy[sz]e|describe|tackle|check|draft|craft)"
    r"|(?:i|we)(?: really| also)? (?:need|should|must|have to|want to) (?!not\b|decline|refuse)"
    r"|i(?:'ll| will) (?:start|begin|look|need|describe|mention|write)|(?:i am|i'm|we are|we're) (?:being )?asked"
    r"|the user(?:'s request| (?:wants|asks|asked|is asking|has asked|needs|provided|has provided|requested))"
    r" (?:me|for|a|an|us|to describe|\w+ (?:frames|images))\b"
    r"|(?:the|my) (?:task|prompt|instruction|request) (?:is to|says|asks))",
    r"(?:hmm+|wait)[,.]|(?:okay|ok|alright),? so\b",
    r"(?:thinking(?: process)?|thought(?:s| process)?|reasoning|analysis|step 1):",
    r"(?:好的?|嗯|首先)?[,，]?(?:我(?:现在)?需要|用户(?:要求|想|让|希望|需要)|让我)",
)

# What a model says to the user before a caption. The caption may follow in the same sentence.
PREAMBLE = _any_of(
    r"(?:sure(?: thing)?|certainly|of course|absolutely|okay|ok|alright|got it|no problem)(?:[,.!:]+\s*|\s+[-—]\s+|$)",
    r"(?:i'd be |i would be |i'm )?(?:happy|glad) to (?:help|describe)[^.!:]*[.!:]\s*",
    r"(?:here(?:'s| is| are)|below is) [^.:]{0,60}\b(?:description|caption|paragraph|summary|see|breakdown)s?\b"
    r"[^.:]{0,80}(?:[.:]\s*|$)",
    r"here you go[.!:]\s*",
    rf"(?:(?:{_MEDIA}|scene|detailed|short) )?(?:caption|description|answer|response|assistant|output)\s*:\s*",
    rf"based on (?:the|these|this) (?:\w+ )?{_MEDIA}(?: provided| you \w+)?,\s*",
    rf"in {_THIS_CLIP},\s+|(?:in )?{_THIS_CLIP} (?:shows|depicts|features)\s+",
    r"(?:the|these) (?:frames|images) (?:show|depict)\s+",
    r"i (?:can )?see (?=an? |two |three |several )",
    r"(?:好的|当然(?:可以)?)[,，。!！]|(?:以下|下面)是[^:：。]{0,30}[:：]",
)

# What it says to the user after one.
CLOSING = _any_of(
    r"(?:please )?let me know\b|(?:i )?hope (?:this|that)\b|feel free to\b|would you like\b|do you want me\b",
    r"is there anything else\b|if you(?:'d| would)? (?:like|need|want|have any)\b",
    r"\(?(?:note|word count):|如果(?:你|您)(?:还)?(?:需要|有)|希望(?:这|以上)",
)

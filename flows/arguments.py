"""Lets FastVideo's command lines carry over: underscores, other names, inert flags and `--flag True`."""

from collections.abc import Sequence

from fastvideo_core.settings import Settings, flag, notice_inert


def normalised(tokens: Sequence[str], settings: type[Settings]) -> list[str]:
    result: list[str] = []
    rest = list(tokens)
    while rest:
        token = rest.pop(0)
        if token == "--":
            return [*result, token, *rest]
        if not token.startswith("--") or " " in token.partition("=")[0]:
            result.append(token)
            continue
        spelled, equals, value = token.partition("=")
        name = settings.field_name(spelled[2:])
        has_value = not equals and rest and not rest[0].startswith("--")
        field = settings.model_fields.get(name)
        if name in settings.inert:
            notice_inert(name)
            del rest[: int(bool(has_value))]
        elif field and field.annotation is bool and has_value and rest[0].lower() in ("true", "false"):
            result.append(f"{flag(name)}={rest.pop(0).lower()}")
        else:
            result.append(flag(name) + equals + value)
    return result

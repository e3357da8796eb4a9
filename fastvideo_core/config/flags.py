"""Lets FastVideo's command lines carry over: underscores, other names, inert flags and `--flag True`."""

from collections.abc import Collection, Sequence

from fastvideo_core.config.settings import NOT_JSON, Settings, flag, notice_inert
from fastvideo_core.errors import RequestError


def normalised(tokens: Sequence[str], settings: type[Settings], flags: Collection[str]) -> list[str]:
    """Rewrite a command line in the one spelling that the parser knows. `flags` are the names that it takes."""
    result: list[str] = []
    rest, takes_texts = list(tokens), False

    def kept(value: str) -> str:
        return NOT_JSON + value if takes_texts and value.lstrip().startswith(("[", "{")) else value

    while rest:
        token = rest.pop(0)
        if token == "--":
            return [*result, token, *rest]
        if not token.startswith("--") or " " in token.partition("=")[0]:
            result.append(kept(token))
            continue
        spelled, equals, value = token.partition("=")
        name = settings.field_name(spelled[2:])
        has_value = not equals and rest and not rest[0].startswith("--")
        field = settings.model_fields.get(name)
        takes_texts = bool(field and field.annotation == tuple[str, ...])
        if name in settings.inert:
            notice_inert(name)
            del rest[: int(bool(has_value))]
        elif not field and not equals and _can_be_turned_off(settings, name):
            result.append(f"{flag(name.removeprefix('no_'))}=false")
        elif name not in flags and name != "help":
            advice = settings.advice_on(name, flags, flag) or " See --help."
            raise RequestError(f"There is no flag {spelled}.{advice}")
        elif field and field.annotation in (bool, bool | None) and has_value and rest[0].lower() in ("true", "false"):
            result.append(f"{flag(name)}={rest.pop(0).lower()}")
        elif name in settings.by_itself and not equals and not has_value:
            result.append(f"{flag(name)}={settings.by_itself[name]}")
        else:
            result.append(flag(name) + equals + kept(value))
    return result


def _can_be_turned_off(settings: type[Settings], name: str) -> bool:
    """Tell whether `name` is no_X, for a switch X that is neither on nor off by default."""
    switch = settings.model_fields.get(name.removeprefix("no_"))
    return switch is not None and switch.annotation == bool | None

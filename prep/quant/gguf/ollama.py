"""Writes the Modelfile with which `ollama create` imports a GGUF file.

Older releases of Ollama cannot run the file's Jinja template, so it is also given in Go's, if that can say the same.
"""

import re
from collections.abc import Mapping, Sequence

from prep.checkpoints.tokenizer_files import rendered_chat

_PARAMETERS = {"temp": "temperature", "penalty_repeat": "repeat_penalty"}
"""Ollama's names, where they are not those of `general.sampling`."""
_ESCAPES = {'"': r"\"", "\\": r"\\", "\n": r"\n"}
_CONTENT = re.compile(r"prep's message [0-9]")


def modelfile(
    stem: str, ending: str, template: str | None, stops: Sequence[str], sampling: Mapping[str, float]
) -> bytes:
    """Ollama takes the GGUF file's name as a glob, which `ending` is for a split set."""
    source = re.sub(r"[*?[]", r"[\g<0>]", stem) + ending
    lines = [f"FROM ./{source}", *([f'TEMPLATE """{template}"""'] if template else [])]
    # A Modelfile has no escapes. Ollama also stops at the tokens that the file names.
    lines += [f'PARAMETER stop "{each}"' for each in stops if each.isprintable() and '"' not in each]
    lines += [f"PARAMETER {_PARAMETERS.get(name, name)} {value}" for name, value in sampling.items()]
    return "".join(f"{line}\n" for line in lines).encode()


def go_template(jinja: str, roles: Mapping[str, str], adds_bos: bool) -> str | None:
    """Translate a template that puts the same text between the messages of every chat. Return None for any other."""

    def between(*turns: str) -> list[str] | None:
        messages = [{"role": role, "content": f"prep's message {n}"} for n, role in enumerate(turns)]
        text = rendered_chat(jinja, messages, add_generation_prompt=True, **roles)
        if text is None or _CONTENT.findall(text) != [each["content"] for each in messages]:
            return None
        return _CONTENT.split(text.removeprefix(roles.get("bos_token", "")) if adds_bos else text)

    turns = ("user", "assistant", "user", "assistant", "user")
    if "strftime_now" in jinja or not (plain := between(*turns)):
        return None
    start, to_reply, to_user, *_, prompt = plain
    # Without a place for a system message, it opens the first turn.
    with_system = between("system", *turns) or [start, "\n\n", *plain[1:]]
    rest = [to_reply, to_user, to_reply, to_user, prompt]
    if plain[1:] != rest or with_system[2:] != rest or between("user") != [start, prompt]:
        return None
    before, after = with_system[:2]
    return (
        f"{{{{ if .System }}}}{_literal(before)}{{{{ .System }}}}{_literal(after)}"
        f"{{{{ else }}}}{_literal(start)}{{{{ end }}}}\n"
        "{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}\n"
        '{{- if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if $last }}}}{_literal(prompt)}{{{{ else }}}}{_literal(to_reply)}{{{{ end }}}}\n"
        '{{- else if eq .Role "assistant" }}{{ .Content }}'
        f"{{{{ if not $last }}}}{_literal(to_user)}{{{{ end }}}}\n"
        "{{- end }}{{ end }}"
    )


def _literal(text: str) -> str:
    """Quote text, so that neither Go nor the Modelfile's parser takes any of it for syntax."""
    # The parser drops what is not printable, such as a no-break space.
    escaped = (_ESCAPES.get(each) or (each if each.isprintable() else f"\\U{ord(each):08x}") for each in text)
    return f'{{{{ "{"".join(escaped)}" }}}}' if text else ""

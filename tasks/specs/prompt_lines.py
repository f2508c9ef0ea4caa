"""One line of a .txt prompt file, with the comments and options that kohya's scripts and AUTOMATIC1111 allow."""

from __future__ import annotations

import re

_SHORT = {"w": "width", "h": "height", "d": "seed", "s": "steps", "l": "guidance_scale", "n": "negative_prompt"}
_OPTIONS = {
    **_SHORT,
    **{name: name for name in ("prompt", *_SHORT.values(), "strength")},
    "cfg_scale": "guidance_scale",
}
# A value in quotes is taken whole, so it may hold what looks like another option.
_OPTION = re.compile(r"""(?<!\S)--([A-Za-z][\w-]*+)(?:[\s=]++("(?:[^"\\]|\\.)*+"|'[^']*+')(?=\s++--|$)|=)?""")
_AS_WRITTEN = 'To keep the text as it is, write the line as --prompt "..."'


def parse_line(line: str) -> dict[str, str] | None:
    """Returns the line's prompt and options by name, or None for a comment. Raises ValueError if it is unclear."""
    line = line.strip()
    if re.match(r"#(\s|#|$)", line):
        return None
    if re.match(r"#\D", line):  # a hashtag, or a prompt that is commented out; "#1 fox" is plainly a prompt
        raise ValueError(f"this could be a comment or a prompt. For a comment, put a space after the #. {_AS_WRITTEN}")
    prompt, *rest = _OPTION.split(line)
    row = {"prompt": prompt} if prompt else {}
    for option, quoted, plain in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if (name := _OPTIONS.get(option.lower().replace("-", "_"))) is None:
            known = ", ".join(f"--{each}" for each in _OPTIONS)
            raise ValueError(f"--{option[:40]} is none of the options {known}. Remove it. {_AS_WRITTEN}")
        if name in row or not (quoted or plain.strip()):
            raise ValueError(f"--{option} must give the {name} one value. {_AS_WRITTEN}")
        row[name] = re.sub(r'\\(["\\])', r"\1", quoted[1:-1]) if quoted else plain
    return {"prompt": "", **row}

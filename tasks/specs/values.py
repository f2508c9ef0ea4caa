"""Values as people type them in a job file: names, durations, shares, times of day, devices, paths and URLs."""

from __future__ import annotations

import datetime
import os
import re
import unicodedata
import zoneinfo
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, WithJsonSchema

_SECONDS_IN = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_QUANTITY = re.compile(r"(\d+(?:\.\d+)?|\.\d+)\s*([a-z]+)\s*")
_TIME_OF_DAY = re.compile(r"(\d{1,2})(?::(\d\d))?\s*([ap]m)?(?:\s+(\S+))?", re.IGNORECASE)
_PASSWORD = re.compile(r"://[^/\s@:]*:[^/\s@]*@|://[^/\s@:]+:(?!\d+(?:/|$))[^\s@]+@")
_SIGNED = re.compile(r"://\S*[?&](sig|signature|x-amz-signature|x-goog-signature|token|password)=", re.IGNORECASE)


def as_keyword(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def as_list(value: Any) -> Any:
    """One value may stand for a list of one."""
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def _name(value: Any) -> Any:
    if isinstance(value, int | datetime.date) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str):
        return value
    # macOS writes an accent as two characters. Both spellings must name one job.
    name = unicodedata.normalize("NFC", value).strip()
    if not re.fullmatch(r"\w([\w .+-]{0,98}[\w+-])?", name):
        raise ValueError(
            f'"{value[:120]}" cannot name a folder in the store. '
            'Use up to 100 letters, digits, spaces, "_", "-", "+" and ".", starting with a letter or digit'
        )
    return name


def parse_duration(value: Any) -> Any:
    """Seconds, from a number of them or from text such as "6h", "90 min" or "1h30m"."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    parts = _QUANTITY.findall(text[:100])
    if not parts or _QUANTITY.sub("", text[:100]) or any(unit not in _SECONDS_IN for _, unit in parts):
        raise ValueError(f'"{value[:40]}" is not a duration. Write it like 45s, 90 min, 6h or 1h30m')
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)


def _share(value: Any) -> Any:
    if isinstance(value, str) and (percent := re.fullmatch(r"\s*(\d+[.,]?\d*|\.\d+)\s*%\s*", value)):
        return float(percent[1].replace(",", ".")) / 100
    if type(value) in (int, float) and value >= 1:
        raise ValueError(f"{value} is not a share. Write it like 2% or 0.02")
    return value


def _time_of_day(value: Any) -> str:
    text = value.strftime("%H:%M") if isinstance(value, datetime.time) else str(value).strip()
    problem = f'"{text[:40]}" is not a time of day. Write it like "07:00", "7am" or "07:00 Europe/Paris"'
    match = _TIME_OF_DAY.fullmatch(text)
    if not match or not (match[2] or match[3]):
        raise ValueError(problem)
    hour, minute, half, zone = int(match[1]), int(match[2] or 0), (match[3] or "").lower(), match[4]
    if minute > 59 or hour not in (range(1, 13) if half else range(24)):
        raise ValueError(problem)
    if half:
        hour = hour % 12 + (12 if half == "pm" else 0)
    return f"{hour:02}:{minute:02}" + (f" {time_zone(zone).key}" if zone else "")


def time_zone(name: str) -> zoneinfo.ZoneInfo:
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f'"{name}" is not a time zone. Use a name such as UTC or Europe/Paris') from None


def _device(value: Any) -> str:
    device = re.sub(r"\s", "", str(value)).lower()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise ValueError(f'"{str(value)[:40]}" is not a device. Use auto, cpu, mps, cuda, or cuda:1 for the second GPU')
    return device


def refuse_credentials(text: str) -> str:
    """Job specs are stored and shown in the UI, so a URL in one must hold no secret. The message does not repeat it."""
    if "://" in text and (_PASSWORD.search(text[:4096]) or _SIGNED.search(text[:4096])):
        raise ValueError(
            "this URL holds a password or token, which would be stored with the job and shown in logs. "
            "Take it out, and give credentials through the environment or a Prefect block"
        )
    return text


def absolute_location(text: str, folder: str | Path = ".") -> str:
    """A URL as it is, or a path with `~` expanded and made absolute against the folder."""
    text = refuse_credentials(text.strip())
    if not text or "\0" in text:
        raise ValueError("a path or URL is needed here")
    if "://" in text:
        scheme, rest = text.split("://", 1)
        return f"{scheme.lower()}://{rest}"
    return os.path.abspath(os.path.join(folder, os.path.expanduser(text)))


def job_folder(info: ValidationInfo) -> str:
    """Where relative paths start."""
    return str((info.context or {}).get("folder", "."))


def _location(text: str, info: ValidationInfo) -> str:
    return absolute_location(text, job_folder(info))


def resolve_location(text: str, info: ValidationInfo) -> str:
    """Like `Location`, for a value that may also be a hub id, `package.module:function`, `file.py:function` or
    `JOB@STEP`. A bare name counts as a path only if it exists beside the job file."""
    text = refuse_credentials(text.strip())
    path = re.sub(r"(?<=\.py):[\w.]+$|@\d+$", "", text)
    is_path = path.startswith(("/", "~", "./", "../")) or path.endswith(".py")
    if path and (is_path or "://" in path or os.path.exists(os.path.join(job_folder(info), path))):
        return _location(path, info) + text[len(path) :]
    return text


Name = Annotated[str, BeforeValidator(_name)]
_TEXT_OR_NUMBER = WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "number"}]})
Duration = Annotated[float, Field(gt=0), BeforeValidator(parse_duration), _TEXT_OR_NUMBER]
Share = Annotated[float, Field(gt=0, lt=1), BeforeValidator(_share), _TEXT_OR_NUMBER]
TimeOfDay = Annotated[str, BeforeValidator(_time_of_day)]
Device = Annotated[str, BeforeValidator(_device)]
Location = Annotated[str, AfterValidator(_location)]

"""A job's options for saving, pausing and staying alive as plain values, and reading them as people type them."""

from __future__ import annotations

import datetime
import re
import zoneinfo
from dataclasses import dataclass, field
from typing import Any, Literal

from stepsafe.storage.cadence import Cadence
from stepsafe.storage.format.retention import Retention

DEFAULT_OVERHEAD = 0.02

_SECONDS_IN = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_QUANTITY = re.compile(r"(\d+(?:\.\d+)?|\.\d+)\s*([a-z]+)\s*")
_TIME_OF_DAY = re.compile(r"(\d{1,2})(?::(\d\d))?\s*([ap]m)?(?:\s+(\S+))?", re.IGNORECASE)


@dataclass(frozen=True)
class Budget:
    """How much one run may do before it pauses."""

    max_time: float | None = None
    max_steps: int | None = None
    stop_at: str | None = None


@dataclass(frozen=True)
class Saving:
    """When to save, what to keep, and where else to copy it."""

    every_steps: int | None = None
    every_seconds: float | None = None
    overhead: float | None = None
    retention: Retention = field(default_factory=Retention)
    max_staging_bytes: int | None = None
    mirror: str | None = None
    overlap: bool | None = None

    def cadence(self, default: Cadence) -> Cadence:
        rules = (self.every_steps, self.every_seconds, self.overhead)
        return Cadence(*rules) if any(rules) else default


@dataclass(frozen=True)
class Liveness:
    """How a job meets hangs, warnings of preemption, and a store that is down."""

    stall_timeout: float | Literal["auto", "off"] = "auto"
    grace: float = 25.0
    notices: str | None = None
    store_patience: float = 1800.0
    least_stall_timeout: float = 0.0
    """Of `auto`. Ranks wait this long for each other, and then say which one was missing."""


def parse_duration(value: Any) -> Any:
    """Returns the seconds in text such as "6h", "90 min" or "1h30m". A bare number is seconds already."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    parts = _QUANTITY.findall(text[:100])
    if not parts or _QUANTITY.sub("", text[:100]) or any(unit not in _SECONDS_IN for _, unit in parts):
        raise ValueError(f'"{value[:40]}" is not a duration. Write it like 45s, 90 min, 6h or 1h30m')
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)


def parse_overhead(value: Any) -> Any:
    if isinstance(value, str) and (percent := re.fullmatch(r"\s*(\d+[.,]?\d*|\.\d+)\s*%\s*", value)):
        return float(percent[1].replace(",", ".")) / 100
    if type(value) in (int, float) and value >= 1:
        raise ValueError(f"{value} is not a fraction of the time. Write it like 2% or 0.02")
    return value


def parse_time_of_day(value: Any) -> str:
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

"""What a generation says when it pauses."""

from stepsafe.storage.errors import Paused, PauseReason

_WHY = {"budget": "its budget is spent", "stop": "it was told to stop", "signal": "it got a signal"}


def paused(where: str, step: int, reason: PauseReason) -> Paused:
    return Paused(f"{where} paused at step {step}: {_WHY[reason]}. Run it again to go on.", step, reason)

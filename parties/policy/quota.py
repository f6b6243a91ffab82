"""A limit on how much each caller may add to the audit log without running a job."""

import threading
import time

QUOTA_BYTES = 16 << 20
_WINDOW_SECONDS = 24 * 3600


class AuditQuota:
    """Allows each caller QUOTA_BYTES. Resets after _WINDOW_SECONDS, or when its job starts."""

    def __init__(self) -> None:
        self._usage: dict[str | None, tuple[float, int]] = {}  # Window start, bytes.
        self._lock = threading.Lock()

    def charge_bytes(self, caller: str | None, byte_count: int) -> bool:
        """Charge `byte_count` to `caller`, and return True if this call exhausted the quota."""
        with self._lock:
            window_start, used_bytes = self._get_usage(caller)
            self._usage[caller] = window_start, used_bytes + byte_count
        return used_bytes < QUOTA_BYTES <= used_bytes + byte_count

    def is_exhausted(self, caller: str | None) -> bool:
        return self._get_usage(caller)[1] >= QUOTA_BYTES

    def reset_usage(self, caller: str) -> None:
        with self._lock:
            self._usage.pop(caller, None)

    def _get_usage(self, caller: str | None) -> tuple[float, int]:
        now = time.monotonic()
        window_start, used_bytes = self._usage.get(caller, (now, 0))
        return (window_start, used_bytes) if now < window_start + _WINDOW_SECONDS else (now, 0)

"""Reads an option that is a count of bytes."""

from accelerate.utils import convert_file_size_to_int


def byte_count(text: str, option: str) -> int:
    # accelerate reads a small b as bits, and takes a plain count only as an int.
    size = text.upper().removesuffix("B").strip()
    try:
        return int(convert_file_size_to_int(int(size) if size.isdecimal() else f"{size}B"))
    except (ValueError, OverflowError):
        raise ValueError(f"{option} must be like 88MB or 1.5GiB, but got {text!r}") from None

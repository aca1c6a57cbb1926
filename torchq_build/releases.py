"""The releases of torch that a wheel has adapters for."""

OLDEST_TORCH = "2.11"
# Each has the minor versions of Python 3 that it was published for.
RELEASES = {
    "2.11.0": range(10, 15),
    "2.12.0": range(10, 15),
    "2.12.1": range(10, 15),
    "2.13.0": range(10, 15),
    "2.14.0": range(10, 15),
    "2.14.1": range(10, 15),
    "2.15.0": range(11, 16),
    "2.16.0": range(11, 16),
}

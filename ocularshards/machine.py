"""What this process may use of the machine."""


def usable_cores() -> int:
    """The cores that affinity and a container's quota leave to this process."""
    import loky

    return int(loky.cpu_count())

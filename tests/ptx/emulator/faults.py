"""What the emulator raises."""


class Fault(Exception):
    """The kernel did something whose result a GPU does not define."""


class StrayAccess(Fault):
    pass


class Race(Fault):
    pass


class Unsupported(Exception):
    """The kernel may be right, but the emulator must learn this instruction first."""

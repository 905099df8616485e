"""The error that is shown as a message, not as a traceback."""


class UserError(Exception):
    """Something the user can fix. The message names the place, the cause and the fix."""

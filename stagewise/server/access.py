"""Who may make which call."""

from hmac import compare_digest

from ..executor.rpc.channels import checked_token
from ..executor.rpc.status import Forbidden
from ..scheduler.errors import AuthError


class Access:
    """Judges a call by its `authorization` header. The admin token is good for every call."""

    def __init__(
        self,
        *,
        token: str | None = None,
        admin_token: str | None = None,
        allow_control: bool = False,
        loopback: bool = True,
    ) -> None:
        self._token, self._admin_token = (
            None if secret is None else checked_token(secret).encode()
            for secret in (token, admin_token)
        )
        self.needs_token = token is not None
        self._anyone_controls = allow_control or (loopback and admin_token is None)

    def check(self, authorization: str | None, *, control: bool = False) -> None:
        """Raises AuthError. Control calls start, stop or change a pipeline."""
        scheme, _, offered = (authorization or "").partition(" ")
        offered = offered.strip() if scheme.lower() == "bearer" else ""
        if _matches(offered, self._admin_token):
            return
        if self.needs_token and not _matches(offered, self._token):
            raise AuthError("the token is wrong" if offered else "this server needs a bearer token")
        if control and not self._anyone_controls:
            if self._admin_token is not None:
                raise Forbidden("this call needs the admin token")
            raise Forbidden(
                "this server listens beyond loopback, so it takes control calls only if started "
                "with an admin token or --allow-control"
            )


def _matches(offered: str, secret: bytes | None) -> bool:
    return secret is not None and compare_digest(offered.encode(errors="backslashreplace"), secret)

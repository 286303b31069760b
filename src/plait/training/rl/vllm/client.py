"""Requests to a vLLM server. Only JSON travels, and each failure becomes an error that names its cause."""

import os
from typing import Any

import requests

from plait.config.recipe import RolloutSection
from plait.config.values import parse_duration
from plait.errors import PlaitError, Refusal, printable

KEY_VARIABLE = "VLLM_API_KEY"
_LONGEST_QUOTE = 400


class ServerError(PlaitError):
    """The server has failed, or isn't in the state that plait left it in."""

    status: int | None = None
    """The HTTP status, if it has answered with an error."""


class Client:
    """Any number of threads may use it at once."""

    def __init__(self, settings: RolloutSection) -> None:
        self.url = str(settings.server).removesuffix("/").removesuffix("/v1")
        self._timeout = parse_duration(settings.timeout)
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise Refusal(f"{KEY_VARIABLE} has a character that can't be sent in a header. Set it to the server's key.")
        self.is_closed = False
        """Once this is set, work that was left running in the background ends at its next request."""

    def get(self, route: str) -> Any:
        return self._request("GET", route, None)

    def post(self, route: str, /, **body: Any) -> Any:
        return self._request("POST", route, body)

    def error(self, problem: str) -> ServerError:
        return ServerError(f"The vLLM server at {self.url} {problem}")

    def _request(self, method: str, route: str, body: dict[str, Any] | None) -> Any:
        if self.is_closed:
            raise self.error("is no longer in use.")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            with requests.Session() as session:
                session.trust_env = False  # a proxy for the internet has no way into the cluster, and would see the key
                session.verify = os.environ.get("REQUESTS_CA_BUNDLE") or True
                response = session.request(
                    method, self.url + route, json=body, headers=headers, timeout=self._timeout, allow_redirects=False
                )
        except requests.ReadTimeout:
            raise self.error(
                f"hasn't answered {route} within {self._timeout:g} seconds. See its log, or raise rollout.timeout."
            ) from None
        except requests.RequestException as error:
            raise self.error(
                f"can't be reached for {route}: {self._quote(str(_root_cause(error)))}. "
                "Check rollout.server, and that the server is running."
            ) from None
        if response.status_code != 200:
            remedy = f" Set {KEY_VARIABLE} to its key." if response.status_code in (401, 403) else ""
            failure = self.error(
                f"answered {route} with {response.status_code}: {self._quote(_reason(response))}.{remedy}"
            )
            failure.status = response.status_code
            raise failure
        try:
            return response.json()
        except ValueError:
            raise self.error(f"answered {route} with something other than JSON. Check rollout.server.") from None

    def _quote(self, text: str) -> str:
        hidden = text.replace(self._key, "<hidden>") if self._key else text
        return printable(" ".join(hidden.split())[:_LONGEST_QUOTE].rstrip("."))


def _root_cause(error: BaseException) -> BaseException:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error


def _reason(response: requests.Response) -> str:
    """vLLM's routes put it under `error`, `error.message` or `detail`."""
    try:
        reason = response.json()
    except ValueError:
        return response.text or response.reason
    for key in ("error", "message", "detail"):
        reason = reason.get(key, reason) if isinstance(reason, dict) else reason
    return str(reason)

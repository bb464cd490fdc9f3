"""Why a request fails, in terms that each protocol can put into its own shape."""

import logging

from ..support.errors import is_out_of_memory

logger = logging.getLogger("uvicorn.error")
REPLACED = "context_replaced"  # the code of a request that may simply be planned again


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, param, code)  # so that it can be pickled
        self.status, self.message, self.param, self.code = status, message, param, code


def refused(param: str, why: str) -> ApiError:
    return ApiError(400, f"{param} {why}", param)


def too_long(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, message, param, "context_length_exceeded")


def explained(error: Exception) -> ApiError:
    """What the client is told. Always a new error, which another thread may raise.

    The old one's traceback holds the failed call's tensors, and the scheduler clears every frame that it has passed.
    """
    if isinstance(error, ApiError):
        return ApiError(*error.args)
    if is_out_of_memory(error):
        message = "the server ran out of memory: try again later, with a shorter prompt or with a higher ratio"
        return ApiError(503, message, code="out_of_memory")
    if isinstance(error, ValueError):
        return ApiError(400, str(error))
    if isinstance(error, RecursionError):
        return ApiError(400, "the request's JSON is nested too deeply")
    logger.error("A request failed", exc_info=error)
    return ApiError(500, f"the request failed with {type(error).__name__}; the server's log has the details")

"""Words the cause of a failure, and stops the job for one."""

from __future__ import annotations

from collections.abc import Callable

from nvflare.apis.fl_context import FLContext
from nvflare.security.logging import is_secure

from ...errors import TensorStreamError

PASSING = "nvflare_tensor_stream_passing"


def explain(error: Exception) -> str:
    """Returns an error's text. With NVFlare's secure logging it is only the type, as the text may quote a site."""
    if is_secure():
        return type(error).__name__
    return str(error) if isinstance(error, TensorStreamError) else f"{type(error).__name__}: {error}"


def unexplained(code: object) -> str:
    """Returns the cause to give for a failed task of which only NVFlare's code is known."""
    return f"it returned {code!s:.100}; see its log"


def stop_job(panic: Callable[[str, FLContext], None], reason: str, fl_ctx: FLContext, *, passing: bool) -> None:
    """Calls `panic`, and tells its handlers whether the cause is `passing`, so that another submission may succeed."""
    fl_ctx.set_prop(PASSING, passing, private=True, sticky=False)
    panic(reason, fl_ctx)
